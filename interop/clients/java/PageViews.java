import java.time.Duration;
import java.util.Map;
import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.KeyValue;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.KStream;
import org.apache.kafka.streams.kstream.TimeWindows;
import org.apache.kafka.streams.processor.api.ContextualProcessor;
import org.apache.kafka.streams.processor.api.Record;
import org.apache.kafka.streams.state.KeyValueStore;
import org.apache.kafka.streams.state.Stores;

/**
 * A Kafka Streams application. Its input has a view's id as the key and its page as the value. Each
 * view gives two results: "PAGE@MINUTE COUNT" from a window, and "PAGE COUNT ID" from a store.
 */
public class PageViews {
    static class Numbering extends ContextualProcessor<String, String, String, String> {
        @Override
        public void process(Record<String, String> view) {
            KeyValueStore<String, Long> totals = context().getStateStore("totals");
            Long before = totals.get(view.key());
            long count = before == null ? 1 : before + 1;
            totals.put(view.key(), count);
            context().forward(view.withValue(view.key() + " " + count + " " + view.value()));
        }
    }

    public static void main(String[] args) {
        String bootstrap = args[0], input = args[1], output = args[2], group = args[3];
        String instance = args[4], stateDirectory = args[5];

        var builder = new StreamsBuilder();
        builder.addStateStore(Stores.keyValueStoreBuilder(
                Stores.persistentKeyValueStore("totals"), Serdes.String(), Serdes.Long()));
        KStream<String, String> byPage = builder.<String, String>stream(input)
                .map((id, page) -> KeyValue.pair(page, id))
                .repartition();
        byPage.process(Numbering::new, "totals").to(output);
        byPage.groupByKey()
                .windowedBy(TimeWindows.ofSizeAndGrace(Duration.ofMinutes(1), Duration.ofDays(1)))
                .count()
                .toStream((window, count) -> window.key() + "@" + window.window().start() / 60_000)
                .mapValues((key, count) -> key + " " + count)
                .to(output);

        var settings = new Properties();
        settings.putAll(Map.of(
                "bootstrap.servers", bootstrap,
                "application.id", group,
                "processing.guarantee", "exactly_once_v2",
                "state.dir", stateDirectory,
                "default.key.serde", Serdes.StringSerde.class,
                "default.value.serde", Serdes.StringSerde.class,
                // Without a cache every update is a result, so a lost or repeated one shows.
                "statestore.cache.max.bytes", 0,
                // By default results wait in the producer until the commit, and a kill would abort none.
                "producer.linger.ms", 1,
                // A static member comes back without waiting for its old session to end.
                "main.consumer.group.instance.id", instance));
        var streams = new KafkaStreams(builder.build(), settings);
        streams.setUncaughtExceptionHandler(error -> {
            error.printStackTrace();
            Runtime.getRuntime().halt(1);
            return null;
        });
        streams.start();
    }
}
