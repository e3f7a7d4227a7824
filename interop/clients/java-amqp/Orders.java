import static java.nio.charset.StandardCharsets.UTF_8;

import com.rabbitmq.client.Channel;
import com.rabbitmq.client.Connection;
import com.rabbitmq.client.ConnectionFactory;
import com.rabbitmq.client.Delivery;
import com.rabbitmq.client.MessageProperties;
import java.util.ArrayDeque;
import java.util.List;
import java.util.Map;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;

/** The orders scenario on RabbitMQ's Java client: URL NAME KEY... */
public class Orders {
    public static void main(String[] args) throws Exception {
        var factory = new ConnectionFactory();
        factory.setUri(args[0]);
        try (Connection connection = factory.newConnection(); Channel channel = connection.createChannel()) {
            run(channel, args[1], List.of(args).subList(2, args.length));
        }
    }

    static void run(Channel channel, String name, List<String> keys) throws Exception {
        String dead = name + ".dead";
        channel.exchangeDeclare(name, "topic", true);
        channel.queueDeclare(dead, true, false, false, null);
        channel.queueDeclare(name, true, false, false,
            Map.of("x-dead-letter-exchange", "", "x-dead-letter-routing-key", dead));
        channel.queueBind(name, name, "order.*.#");

        channel.confirmSelect();
        for (String key : keys) {
            channel.basicPublish(name, key, MessageProperties.PERSISTENT_BASIC, ("about " + key).getBytes(UTF_8));
        }
        channel.waitForConfirmsOrDie();
        System.out.println("confirmed " + keys.size());

        channel.basicQos(2);
        var deliveries = subscribe(channel, name);
        var held = new ArrayDeque<>(List.of(deliveries.take(), deliveries.take()));
        int ready = channel.queueDeclarePassive(name).getMessageCount();
        System.out.println("ready " + ready);
        for (int n = 0; n < 2 + ready; n++) {
            Delivery order = held.isEmpty() ? deliveries.take() : held.remove();
            String key = order.getEnvelope().getRoutingKey();
            System.out.println("received " + key + " " + new String(order.getBody(), UTF_8));
            if (key.endsWith(".bad")) {
                channel.basicNack(order.getEnvelope().getDeliveryTag(), false, false);
            } else {
                channel.basicAck(order.getEnvelope().getDeliveryTag(), false);
            }
        }

        Delivery letter = subscribe(channel, dead).take();
        var death = (Map<?, ?>) ((List<?>) letter.getProperties().getHeaders().get("x-death")).get(0);
        String body = new String(letter.getBody(), UTF_8);
        System.out.println("dead " + body + " " + death.get("reason") + " " + (Long) death.get("count"));
        channel.basicAck(letter.getEnvelope().getDeliveryTag(), false);
    }

    static BlockingQueue<Delivery> subscribe(Channel channel, String queue) throws Exception {
        var deliveries = new LinkedBlockingQueue<Delivery>();
        channel.basicConsume(queue, false, (tag, delivery) -> deliveries.add(delivery), tag -> {});
        return deliveries;
    }
}
