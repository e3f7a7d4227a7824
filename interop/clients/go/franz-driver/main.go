// The driver (see interop/README.md) for franz-go.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
)

type header struct {
	Key   string `json:"key"`
	Value []byte `json:"value"`
}

type record struct {
	Partition int32    `json:"partition"`
	Offset    int64    `json:"offset"`
	Key       []byte   `json:"key"`
	Value     []byte   `json:"value"`
	Headers   []header `json:"headers"`
	Timestamp int64    `json:"timestamp"`
}

type request struct {
	Op, Topic, Codec      string
	Partitions, Partition int32
	Offset, Timestamp     int64
	Count                 int
	Records               []record
}

var (
	ctx       = context.Background()
	producers = map[string]*kgo.Client{}
	codecs    = map[string]kgo.CompressionCodec{
		"none": kgo.NoCompression(), "gzip": kgo.GzipCompression(), "snappy": kgo.SnappyCompression(),
		"lz4": kgo.Lz4Compression(), "zstd": kgo.ZstdCompression(),
	}
)

func connect(options ...kgo.Opt) *kgo.Client {
	client, err := kgo.NewClient(append(options, kgo.SeedBrokers(os.Args[1]), kgo.MetadataMinAge(100*time.Millisecond))...)
	if err != nil {
		log.Fatal(err)
	}
	return client
}

func produce(req request) ([]int64, error) {
	if producers[req.Codec] == nil {
		producers[req.Codec] = connect(kgo.ProducerBatchCompression(codecs[req.Codec]), kgo.RecordPartitioner(kgo.ManualPartitioner()))
	}
	var records []*kgo.Record
	for _, each := range req.Records {
		sent := &kgo.Record{Topic: req.Topic, Partition: each.Partition, Key: each.Key, Value: each.Value}
		if each.Timestamp != 0 {
			sent.Timestamp = time.UnixMilli(each.Timestamp)
		}
		for _, h := range each.Headers {
			sent.Headers = append(sent.Headers, kgo.RecordHeader(h))
		}
		records = append(records, sent)
	}
	err := producers[req.Codec].ProduceSync(ctx, records...).FirstErr()
	var offsets []int64
	for _, sent := range records {
		offsets = append(offsets, sent.Offset)
	}
	return offsets, err
}

func consume(req request) ([]record, error) {
	client := connect(kgo.ConsumePartitions(map[string]map[int32]kgo.Offset{req.Topic: {req.Partition: kgo.NewOffset().At(req.Offset)}}))
	defer client.Close()
	var received []record
	for len(received) < req.Count {
		fetches := client.PollRecords(ctx, req.Count-len(received))
		if err := fetches.Err(); err != nil {
			return nil, err
		}
		for _, got := range fetches.Records() {
			headers := []header{}
			for _, h := range got.Headers {
				headers = append(headers, header(h))
			}
			received = append(received, record{got.Partition, got.Offset, got.Key, got.Value, headers, got.Timestamp.UnixMilli()})
		}
	}
	return received, nil
}

func offsetForTime(admin *kadm.Client, req request) (int64, error) {
	listed, err := admin.ListOffsetsAfterMilli(ctx, req.Timestamp, req.Topic)
	found, _ := listed.Lookup(req.Topic, req.Partition)
	// Where no record matches, kadm gives the log end with no timestamp.
	if found.Timestamp == -1 {
		found.Offset = -1
	}
	return found.Offset, errors.Join(err, found.Err)
}

func answer(admin *kadm.Client, req request) (any, error) {
	switch req.Op {
	case "create":
		_, err := admin.CreateTopic(ctx, req.Partitions, -1, nil, req.Topic)
		return nil, err
	case "delete":
		_, err := admin.DeleteTopic(ctx, req.Topic)
		return nil, err
	case "produce":
		return produce(req)
	case "consume":
		return consume(req)
	case "offset_for_time":
		return offsetForTime(admin, req)
	}
	return nil, fmt.Errorf("unknown operation %q", req.Op)
}

func main() {
	admin := kadm.NewClient(connect())
	input, output := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	for {
		var req request
		if err := input.Decode(&req); err == io.EOF {
			return
		} else if err != nil {
			log.Fatal(err)
		}
		result, err := answer(admin, req)
		reply := map[string]any{"result": result}
		var refusal *kerr.Error
		if errors.As(err, &refusal) {
			reply = map[string]any{"error": refusal.Code, "message": err.Error()}
		} else if err != nil {
			log.Fatal(err)
		}
		if err := output.Encode(reply); err != nil {
			log.Fatal(err)
		}
	}
}
