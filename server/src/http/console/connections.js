// The list of Kafka and AMQP connections.

import { tag } from "./dom.js";
import * as format from "./format.js";
import { figure, listingPage, text } from "./table.js";

const optional = (title, field) => text(title, (row) => row[field] ?? "–", field);

const COLUMNS = [
  optional("Peer", "name"),
  text("Protocol", (row) => [tag(row.protocol), row.ssl && tag("TLS")], "protocol"),
  optional("Client", "user_provided_name"),
  optional("Software", "software"),
  optional("User", "user"),
  optional("Virtual host", "vhost"),
  figure("Since", "connected_at", format.moment),
  figure("Received", "recv_oct", format.bytes),
  figure("Sent", "send_oct", format.bytes),
];

export const connections = () => listingPage("Connections", "/connections", COLUMNS, "No client is connected.");
