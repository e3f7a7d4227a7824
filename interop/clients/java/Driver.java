import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Future;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.protocol.Errors;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** The driver (see interop/README.md) for the Java client. With no codec, the producer is on its defaults. */
public class Driver {
    record Header(String key, byte[] value) {}

    record Sent(int partition, byte[] key, byte[] value, List<Header> headers, Long timestamp) {}

    record Received(long offset, byte[] key, byte[] value, List<Header> headers, long timestamp) {}

    record Request(String op, String topic, int partitions, int partition, long offset, int count,
            long timestamp, String codec, List<Sent> records) {}

    private final String bootstrap;
    private final Admin admin;
    private final KafkaConsumer<byte[], byte[]> consumer;
    private final Map<String, KafkaProducer<byte[], byte[]>> producers = new HashMap<>();

    Driver(String bootstrap) {
        this.bootstrap = bootstrap;
        admin = Admin.create(Map.of("bootstrap.servers", bootstrap));
        var bytes = new ByteArrayDeserializer();
        consumer = new KafkaConsumer<>(Map.of("bootstrap.servers", bootstrap, "fetch.max.wait.ms", 50), bytes, bytes);
    }

    public static void main(String[] args) throws Exception {
        var driver = new Driver(args[0]);
        var json = new ObjectMapper();
        var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String line; (line = input.readLine()) != null; ) {
            Map<String, Object> reply;
            try {
                reply = Collections.singletonMap("result", driver.answer(json.readValue(line, Request.class)));
            } catch (ExecutionException failure) {
                reply = Map.of("error", Errors.forException(failure.getCause()).code(), "message", failure.toString());
            }
            System.out.write(json.writeValueAsBytes(reply));
            System.out.println();
        }
    }

    Object answer(Request request) throws Exception {
        var source = new TopicPartition(request.topic, request.partition);
        return switch (request.op) {
            case "create" -> {
                var topic = new NewTopic(request.topic, Optional.of(request.partitions), Optional.empty());
                yield admin.createTopics(List.of(topic)).all().get();
            }
            case "delete" -> admin.deleteTopics(List.of(request.topic)).all().get();
            case "produce" -> produce(request);
            case "consume" -> consume(source, request.offset, request.count);
            case "offset_for_time" -> {
                var found = consumer.offsetsForTimes(Map.of(source, request.timestamp)).get(source);
                yield found == null ? -1 : found.offset();
            }
            default -> throw new IllegalArgumentException(request.op);
        };
    }

    List<Long> produce(Request request) throws Exception {
        var bytes = new ByteArraySerializer();
        var producer = producers.computeIfAbsent(request.codec, codec ->
                new KafkaProducer<>(Map.of("bootstrap.servers", bootstrap, "compression.type", codec), bytes, bytes));
        var pending = new ArrayList<Future<RecordMetadata>>();
        for (var sent : request.records) {
            var record = new ProducerRecord<>(request.topic, sent.partition, sent.timestamp, sent.key, sent.value);
            sent.headers.forEach(header -> record.headers().add(header.key, header.value));
            pending.add(producer.send(record));
        }
        var offsets = new ArrayList<Long>();
        for (var future : pending) {
            offsets.add(future.get().offset());
        }
        return offsets;
    }

    List<Received> consume(TopicPartition source, long offset, int count) {
        consumer.assign(List.of(source));
        consumer.seek(source, offset);
        var received = new ArrayList<Received>();
        while (received.size() < count) {
            for (var got : consumer.poll(Duration.ofSeconds(1))) {
                var headers = Arrays.stream(got.headers().toArray()).map(each -> new Header(each.key(), each.value()));
                received.add(new Received(got.offset(), got.key(), got.value(), headers.toList(), got.timestamp()));
            }
        }
        return received.subList(0, count);
    }
}
