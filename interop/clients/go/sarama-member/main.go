// A group member (see interop/README.md) on sarama, at the Kafka version that it assumes by default.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/IBM/sarama"
)

type printer struct{}

func (printer) Setup(sarama.ConsumerGroupSession) error   { return nil }
func (printer) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (printer) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	for message := range claim.Messages() {
		fmt.Printf("%s\n", message.Value)
		session.MarkMessage(message, "")
	}
	return nil
}

func main() {
	bootstrap, topic, group := os.Args[1], os.Args[2], os.Args[3]
	leaving, _ := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	config := sarama.NewConfig()
	config.Consumer.Offsets.Initial = sarama.OffsetOldest
	config.Consumer.Offsets.AutoCommit.Interval = 500 * time.Millisecond
	config.Consumer.Group.Session.Timeout = 6 * time.Second
	config.Consumer.Group.Heartbeat.Interval = time.Second
	consumer, err := sarama.NewConsumerGroup([]string{bootstrap}, group, config)
	if err != nil {
		log.Fatal(err)
	}
	// Consume returns at each rebalance, and whenever the broker is away.
	for leaving.Err() == nil {
		if err := consumer.Consume(leaving, []string{topic}, printer{}); err != nil {
			log.Print(err)
			time.Sleep(200 * time.Millisecond)
		}
	}
	if err := consumer.Close(); err != nil {
		log.Fatal(err)
	}
}
