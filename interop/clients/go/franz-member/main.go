// A group member (see interop/README.md) on franz-go, whose default assignor is cooperative.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

func main() {
	bootstrap, topic, group := os.Args[1], os.Args[2], os.Args[3]
	leaving, _ := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	client, err := kgo.NewClient(
		kgo.SeedBrokers(bootstrap),
		kgo.ConsumeTopics(topic),
		kgo.ConsumerGroup(group),
		kgo.AutoCommitInterval(500*time.Millisecond),
		kgo.SessionTimeout(6*time.Second),
		kgo.HeartbeatInterval(time.Second),
		kgo.WithLogger(kgo.BasicLogger(os.Stderr, kgo.LogLevelWarn, nil)),
	)
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()
	for leaving.Err() == nil {
		// Automatic commits trail by one poll, so an idle member has to keep polling.
		poll, cancel := context.WithTimeout(leaving, 200*time.Millisecond)
		client.PollFetches(poll).EachRecord(func(record *kgo.Record) { fmt.Printf("%s\n", record.Value) })
		cancel()
	}
}
