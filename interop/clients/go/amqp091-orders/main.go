// The orders scenario on amqp091-go: URL NAME KEY...
package main

import (
	"fmt"
	"log"
	"os"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func main() {
	name, dead, keys := os.Args[2], os.Args[2]+".dead", os.Args[3:]
	connection := must(amqp.Dial(os.Args[1]))
	channel := must(connection.Channel())
	check(channel.ExchangeDeclare(name, "topic", true, false, false, false, nil))
	must(channel.QueueDeclare(dead, true, false, false, false, nil))
	route := amqp.Table{"x-dead-letter-exchange": "", "x-dead-letter-routing-key": dead}
	must(channel.QueueDeclare(name, true, false, false, false, route))
	check(channel.QueueBind(name, "order.*.#", name, false, nil))

	check(channel.Confirm(false))
	confirmed := 0
	for _, key := range keys {
		order := amqp.Publishing{DeliveryMode: amqp.Persistent, Body: []byte("about " + key)}
		if must(channel.PublishWithDeferredConfirm(name, key, false, false, order)).Wait() {
			confirmed++
		}
	}
	fmt.Println("confirmed", confirmed)

	check(channel.Qos(2, 0, false))
	deliveries := must(channel.Consume(name, "", false, false, false, false, nil))
	orders := []amqp.Delivery{<-deliveries, <-deliveries}
	ready := must(channel.QueueDeclarePassive(name, true, false, false, false, nil)).Messages
	fmt.Println("ready", ready)
	for n := range 2 + ready {
		if n == len(orders) {
			orders = append(orders, <-deliveries)
		}
		order := orders[n]
		fmt.Println("received", order.RoutingKey, string(order.Body))
		if strings.HasSuffix(order.RoutingKey, ".bad") {
			check(order.Nack(false, false))
		} else {
			check(order.Ack(false))
		}
	}

	letter := <-must(channel.Consume(dead, "", false, false, false, false, nil))
	death := letter.Headers["x-death"].([]any)[0].(amqp.Table)
	fmt.Println("dead", string(letter.Body), death["reason"], death["count"].(int64))
	check(letter.Ack(false))
	check(channel.Close())
	check(connection.Close())
}
