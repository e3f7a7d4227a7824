//! Every method of AMQP 0-9-1 and of RabbitMQ's extensions, as one table.

use bytes::BytesMut;

use super::field::{Reader, Writer};
use super::frame::{Kind, put_frame};

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum MethodError {
    #[error("unknown method {0}.{1}")]
    Unknown(u16, u16),
    #[error("cannot decode the method's fields")]
    Malformed,
}

macro_rules! field_type {
    ($a:lifetime bit) => {
        bool
    };
    ($a:lifetime short) => {
        &$a[u8]
    };
    ($a:lifetime long) => {
        &$a[u8]
    };
    ($a:lifetime $integer:ident) => {
        $integer
    };
}

/// A row is: class, method, name, variant, [reserved fields], {fields}, [reserved fields].
macro_rules! methods {
    ($(
        $class:literal $id:literal $name:literal $variant:ident
        $([$($before:ident),*])? $({$($field:ident: $type:ident),*} $([$($after:ident),*])?)?;
    )*) => {
        /// A table is given as its encoded entries, without their size, and is not checked here.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Method<'a> {
            $($variant $({$($field: field_type!('a $type)),*})?,)*
        }

        impl<'a> Method<'a> {
            /// The numbers of its class and of itself.
            #[inline]
            pub fn id(&self) -> (u16, u16) {
                match self { $(Self::$variant { .. } => ($class, $id),)* }
            }

            pub fn name(&self) -> &'static str {
                match self { $(Self::$variant { .. } => $name,)* }
            }

            /// `None` if the fields are cut short.
            #[inline(always)]
            fn read(from: &mut Reader<'a>) -> Option<Result<Self, MethodError>> {
                Some(Ok(match (from.u16()?, from.u16()?) {
                    $(($class, $id) => {
                        $($(from.$before()?;)*)?
                        $($(let $field = from.$type()?;)* $($(from.$after()?;)*)?)?
                        Self::$variant $({$($field),*})?
                    })*
                    (class, id) => return Some(Err(MethodError::Unknown(class, id))),
                }))
            }

            #[inline(always)]
            fn write(&self, to: &mut Writer<'_>) {
                match *self {
                    $(Self::$variant $({$($field),*})? => {
                        to.u32(($class << 16) + $id);
                        $($(to.$before(Default::default());)*)?
                        $($(to.$type($field);)* $($(to.$after(Default::default());)*)?)?
                    })*
                }
            }
        }
    };
}

impl<'a> Method<'a> {
    /// Decodes the payload of a method frame.
    #[inline]
    pub fn decode(payload: &'a [u8]) -> Result<Self, MethodError> {
        let mut fields = Reader::new(payload);
        let method = Self::read(&mut fields).ok_or(MethodError::Malformed)??;
        if fields.rest.is_empty() { Ok(method) } else { Err(MethodError::Malformed) }
    }

    /// Adds it as a whole frame. A short string is cut at 255 bytes.
    #[inline]
    pub fn put(&self, out: &mut BytesMut, channel: u16) {
        put_frame(out, Kind::Method, channel, |out| self.write(&mut Writer::new(out)));
    }
}

methods! {
    10 10 "connection.start" ConnectionStart { major: u8, minor: u8, properties: long, mechanisms: long, locales: long };
    10 11 "connection.start_ok" ConnectionStartOk { properties: long, mechanism: short, response: long, locale: short };
    10 20 "connection.secure" ConnectionSecure { challenge: long };
    10 21 "connection.secure_ok" ConnectionSecureOk { response: long };
    10 30 "connection.tune" ConnectionTune { channel_max: u16, frame_max: u32, heartbeat: u16 };
    10 31 "connection.tune_ok" ConnectionTuneOk { channel_max: u16, frame_max: u32, heartbeat: u16 };
    10 40 "connection.open" ConnectionOpen { vhost: short } [short, bit];
    10 41 "connection.open_ok" ConnectionOpenOk [short];
    10 50 "connection.close" ConnectionClose { code: u16, text: short, class: u16, method: u16 };
    10 51 "connection.close_ok" ConnectionCloseOk;
    10 60 "connection.blocked" ConnectionBlocked { reason: short };
    10 61 "connection.unblocked" ConnectionUnblocked;
    10 70 "connection.update_secret" ConnectionUpdateSecret { secret: long, reason: short };
    10 71 "connection.update_secret_ok" ConnectionUpdateSecretOk;

    20 10 "channel.open" ChannelOpen [short];
    20 11 "channel.open_ok" ChannelOpenOk [long];
    20 20 "channel.flow" ChannelFlow { active: bit };
    20 21 "channel.flow_ok" ChannelFlowOk { active: bit };
    20 40 "channel.close" ChannelClose { code: u16, text: short, class: u16, method: u16 };
    20 41 "channel.close_ok" ChannelCloseOk;

    30 10 "access.request" AccessRequest { realm: short, rights: u8 };
    30 11 "access.request_ok" AccessRequestOk { ticket: u16 };

    40 10 "exchange.declare" ExchangeDeclare [u16] {
        exchange: short, kind: short, passive: bit, durable: bit, auto_delete: bit, internal: bit, no_wait: bit,
        arguments: long
    };
    40 11 "exchange.declare_ok" ExchangeDeclareOk;
    40 20 "exchange.delete" ExchangeDelete [u16] { exchange: short, if_unused: bit, no_wait: bit };
    40 21 "exchange.delete_ok" ExchangeDeleteOk;
    40 30 "exchange.bind" ExchangeBind [u16] {
        destination: short, source: short, routing_key: short, no_wait: bit, arguments: long
    };
    40 31 "exchange.bind_ok" ExchangeBindOk;
    40 40 "exchange.unbind" ExchangeUnbind [u16] {
        destination: short, source: short, routing_key: short, no_wait: bit, arguments: long
    };
    40 51 "exchange.unbind_ok" ExchangeUnbindOk;

    50 10 "queue.declare" QueueDeclare [u16] {
        queue: short, passive: bit, durable: bit, exclusive: bit, auto_delete: bit, no_wait: bit, arguments: long
    };
    50 11 "queue.declare_ok" QueueDeclareOk { queue: short, messages: u32, consumers: u32 };
    50 20 "queue.bind" QueueBind [u16] { queue: short, exchange: short, routing_key: short, no_wait: bit, arguments: long };
    50 21 "queue.bind_ok" QueueBindOk;
    50 30 "queue.purge" QueuePurge [u16] { queue: short, no_wait: bit };
    50 31 "queue.purge_ok" QueuePurgeOk { messages: u32 };
    50 40 "queue.delete" QueueDelete [u16] { queue: short, if_unused: bit, if_empty: bit, no_wait: bit };
    50 41 "queue.delete_ok" QueueDeleteOk { messages: u32 };
    50 50 "queue.unbind" QueueUnbind [u16] { queue: short, exchange: short, routing_key: short, arguments: long };
    50 51 "queue.unbind_ok" QueueUnbindOk;

    60 10 "basic.qos" BasicQos { prefetch_size: u32, prefetch_count: u16, global: bit };
    60 11 "basic.qos_ok" BasicQosOk;
    60 20 "basic.consume" BasicConsume [u16] {
        queue: short, consumer_tag: short, no_local: bit, no_ack: bit, exclusive: bit, no_wait: bit, arguments: long
    };
    60 21 "basic.consume_ok" BasicConsumeOk { consumer_tag: short };
    60 30 "basic.cancel" BasicCancel { consumer_tag: short, no_wait: bit };
    60 31 "basic.cancel_ok" BasicCancelOk { consumer_tag: short };
    60 40 "basic.publish" BasicPublish [u16] { exchange: short, routing_key: short, mandatory: bit, immediate: bit };
    60 50 "basic.return" BasicReturn { code: u16, text: short, exchange: short, routing_key: short };
    60 60 "basic.deliver" BasicDeliver {
        consumer_tag: short, delivery_tag: u64, redelivered: bit, exchange: short, routing_key: short
    };
    60 70 "basic.get" BasicGet [u16] { queue: short, no_ack: bit };
    60 71 "basic.get_ok" BasicGetOk {
        delivery_tag: u64, redelivered: bit, exchange: short, routing_key: short, messages: u32
    };
    60 72 "basic.get_empty" BasicGetEmpty [short];
    60 80 "basic.ack" BasicAck { delivery_tag: u64, multiple: bit };
    60 90 "basic.reject" BasicReject { delivery_tag: u64, requeue: bit };
    60 100 "basic.recover_async" BasicRecoverAsync { requeue: bit };
    60 110 "basic.recover" BasicRecover { requeue: bit };
    60 111 "basic.recover_ok" BasicRecoverOk;
    60 120 "basic.nack" BasicNack { delivery_tag: u64, multiple: bit, requeue: bit };

    85 10 "confirm.select" ConfirmSelect { no_wait: bit };
    85 11 "confirm.select_ok" ConfirmSelectOk;

    90 10 "tx.select" TxSelect;
    90 11 "tx.select_ok" TxSelectOk;
    90 20 "tx.commit" TxCommit;
    90 21 "tx.commit_ok" TxCommitOk;
    90 30 "tx.rollback" TxRollback;
    90 31 "tx.rollback_ok" TxRollbackOk;
}
