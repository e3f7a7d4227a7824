import java.util.Map;
import org.apache.kafka.clients.consumer.ConsumerGroupMetadata;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringSerializer;

/**
 * Commits, aborts and leaves open transactions whose ids begin with the second argument, in the topic of that name.
 * This client speaks KIP-890, under which an open transaction's timeout starts again with the broker.
 */
public class Transactions {
    @SuppressWarnings("removal")
    public static void main(String[] args) throws Exception {
        String topic = args[1];
        for (String fate : new String[] {"committed", "aborted", "open", "staged"}) {
            String id = topic + "-" + fate;
            var producer = new KafkaProducer<>(
                    Map.of("bootstrap.servers", args[0], "transactional.id", id, "transaction.timeout.ms", 900_000),
                    new StringSerializer(), new StringSerializer());
            producer.initTransactions();
            producer.beginTransaction();
            producer.send(new ProducerRecord<>(topic, fate)).get();
            if (!fate.equals("open")) {
                var offsets = Map.of(new TopicPartition("plain", 0), new OffsetAndMetadata(7));
                producer.sendOffsetsToTransaction(offsets, new ConsumerGroupMetadata(id));
            }
            if (fate.equals("committed")) {
                producer.commitTransaction();
            } else if (fate.equals("aborted")) {
                producer.abortTransaction();
            }
        }
        // Closing a producer would abort its transaction.
        Runtime.getRuntime().halt(0);
    }
}
