// A transactions program (see interop/README.md) on KafkaJS.
const { writeSync } = require("node:fs");
const { Kafka, logLevel } = require("kafkajs");

async function main(bootstrap, topic, group) {
  const kafka = new Kafka({ brokers: [bootstrap], logLevel: logLevel.NOTHING });
  const producer = kafka.producer({ transactionalId: group, idempotent: true, maxInFlightRequests: 1 });
  await producer.connect();
  for (const [index, word] of ["abort", "commit", "abort"].entries()) {
    const [transaction, offset] = [await producer.transaction(), String(index + 1)];
    await transaction.send({ topic, messages: [{ value: `${word} ${offset}` }] });
    await transaction.sendOffsets({ consumerGroupId: group, topics: [{ topic, partitions: [{ partition: 0, offset }] }] });
    await transaction[word]();
  }
  const last = await producer.transaction();
  await last.send({ topic, messages: [{ value: "end" }] });
  await last.commit();

  const consumer = kafka.consumer({ groupId: `${group}-reader`, readUncommitted: false });
  await consumer.connect();
  await consumer.subscribe({ topic, fromBeginning: true });
  await consumer.run({
    eachMessage: async ({ message }) => {
      writeSync(1, `${message.value}\n`);
      if (String(message.value) === "end") process.exit(0);
    },
  });
}

main(...process.argv.slice(2));
