//! The AMQP codec, against bytes worked out from the specification and against noise.

use bytes::BytesMut;
use millrun_server::amqp::codec::{Frame, FrameError, Header, Kind, Method, MethodError, put_content};

fn encode(method: &Method<'_>) -> BytesMut {
    let mut out = BytesMut::new();
    method.put(&mut out, 1);
    out
}

#[test]
fn bits_share_an_octet_and_reserved_fields_are_zero() {
    let (passive, durable, exclusive, auto_delete, no_wait) = (false, true, false, true, true);
    let method =
        Method::QueueDeclare { queue: b"q", passive, durable, exclusive, auto_delete, no_wait, arguments: b"" };
    let bytes = b"\x01\0\x01\0\0\0\x0d\0\x32\0\x0a\0\0\x01q\x1a\0\0\0\0\xce";
    assert_eq!(encode(&method), bytes[..]);
    assert_eq!(Method::decode(Frame::parse(bytes, 4096).unwrap().unwrap().payload), Ok(method));
}

#[test]
fn a_body_is_cut_to_the_frame_size() {
    let mut out = BytesMut::new();
    put_content(&mut out, 3, &[0, 0], &[7; 5000], 4096);
    let mut rest = &out[..];
    let mut next = || Frame::parse(rest, 4096).unwrap().inspect(|frame| rest = &rest[frame.size()..]);
    assert_eq!(Header::decode(next().unwrap().payload), Some(Header { body_size: 5000, properties: &[0, 0] }));
    assert_eq!(next(), Some(Frame { kind: Kind::Body, channel: 3, payload: &[7; 4088] }));
    assert_eq!((next().unwrap().payload.len(), next()), (912, None));
}

#[test]
fn a_bad_frame_is_refused_without_waiting_for_its_payload() {
    assert!(matches!(Frame::parse(b"\x01\0\0\xff\xff\xff\xff", 4096), Err(FrameError::TooLarge { .. })));
    assert_eq!(Frame::parse(b"\x09\0\0\0\0\0\x09", 4096), Err(FrameError::UnknownKind(9)));
    assert_eq!(Frame::parse(b"\x08\0\0\0\0\0\0\x01", 4096), Err(FrameError::EndMarker(1)));
    assert_eq!(Method::decode(b"\0\x5a\0\x0a\0"), Err(MethodError::Malformed));
}

#[test]
fn whatever_decodes_encodes_to_the_same_method() {
    let (mut dice, mut seen) = (fastrand::Rng::with_seed(1), std::collections::HashSet::new());
    for _ in 0..20_000 {
        let class = dice.choice([10, 20, 30, 40, 50, 60, 85, 90]).unwrap();
        let mut payload = vec![0, class, 0, dice.u8(1..13) * 10 + dice.u8(..3)];
        payload.extend((0..24).map(|_| if dice.u8(..4) == 0 { dice.u8(..4) } else { 0 }));
        for method in (0..payload.len()).filter_map(|size| Method::decode(&payload[..size]).ok()) {
            let bytes = encode(&method);
            assert_eq!(Method::decode(Frame::parse(&bytes, 4096).unwrap().unwrap().payload), Ok(method));
            seen.insert(method.name());
        }
    }
    assert_eq!(seen.len(), 66);
}
