// A group member (see interop/README.md) on KafkaJS.
const { writeSync } = require("node:fs");
const { Kafka, logLevel } = require("kafkajs");

async function main(bootstrap, topic, groupId) {
  const kafka = new Kafka({
    brokers: [bootstrap],
    logLevel: logLevel.WARN,
    // The default logger writes to standard output, which carries the records.
    logCreator: () => (entry) => console.error(JSON.stringify(entry.log)),
    retry: { maxRetryTime: 1000, retries: 120 },
  });
  const consumer = kafka.consumer({
    groupId,
    sessionTimeout: 6000,
    heartbeatInterval: 1000,
    maxWaitTimeInMs: 500,
    retry: { maxRetryTime: 1000, retries: 120 },
  });
  process.on("SIGTERM", () => consumer.disconnect().then(() => process.exit(0)));
  await consumer.connect();
  await consumer.subscribe({ topic, fromBeginning: true });
  await consumer.run({ eachMessage: async ({ message }) => writeSync(1, `${message.value}\n`) });
}

main(...process.argv.slice(2));
