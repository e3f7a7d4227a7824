import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.atomic.AtomicBoolean;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.serialization.StringDeserializer;

/** A group member (see interop/README.md) on the Java client. */
public class Member {
    public static void main(String[] args) {
        String protocol = args[0], bootstrap = args[1], topic = args[2], group = args[3];
        var leaving = new AtomicBoolean();
        // Unlike a shutdown hook, this lets the exit status say whether leaving went well.
        sun.misc.Signal.handle(new sun.misc.Signal("TERM"), signal -> leaving.set(true));

        var settings = new HashMap<String, Object>(Map.of(
                "bootstrap.servers", bootstrap,
                "group.id", group,
                "group.protocol", protocol,
                "auto.offset.reset", "earliest",
                "auto.commit.interval.ms", 500));
        if (protocol.equals("classic")) {
            settings.putAll(Map.of("session.timeout.ms", 6000, "heartbeat.interval.ms", 1000));
        }
        var text = new StringDeserializer();
        try (var consumer = new KafkaConsumer<>(settings, text, text)) {
            consumer.subscribe(List.of(topic));
            while (!leaving.get()) {
                consumer.poll(Duration.ofMillis(200)).forEach(record -> System.out.println(record.value()));
            }
        }
    }
}
