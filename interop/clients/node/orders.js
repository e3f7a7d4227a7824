// The orders scenario on amqplib: URL NAME KEY...
const { EventEmitter, on } = require("node:events");
const amqp = require("amqplib");

async function subscribe(channel, queue) {
  const emitter = new EventEmitter();
  const deliveries = on(emitter, "delivery");
  await channel.consume(queue, (message) => emitter.emit("delivery", message));
  return async () => (await deliveries.next()).value[0];
}

async function main(url, name, ...keys) {
  const connection = await amqp.connect(url);
  const channel = await connection.createConfirmChannel();
  await channel.assertExchange(name, "topic");
  await channel.assertQueue(`${name}.dead`);
  await channel.assertQueue(name, { deadLetterExchange: "", deadLetterRoutingKey: `${name}.dead` });
  await channel.bindQueue(name, name, "order.*.#");

  for (const key of keys) channel.publish(name, key, Buffer.from(`about ${key}`), { persistent: true });
  await channel.waitForConfirms();
  console.log(`confirmed ${keys.length}`);

  await channel.prefetch(2);
  const next = await subscribe(channel, name);
  const held = [await next(), await next()];
  const ready = (await channel.checkQueue(name)).messageCount;
  console.log(`ready ${ready}`);
  for (let n = 0; n < 2 + ready; n++) {
    const order = held.shift() ?? (await next());
    console.log(`received ${order.fields.routingKey} ${order.content}`);
    if (order.fields.routingKey.endsWith(".bad")) channel.nack(order, false, false);
    else channel.ack(order);
  }

  const letter = await (await subscribe(channel, `${name}.dead`))();
  const [death] = letter.properties.headers["x-death"];
  console.log(`dead ${letter.content} ${death.reason} ${death.count}`);
  channel.ack(letter);
  await channel.close();
  await connection.close();
}

main(...process.argv.slice(2));
