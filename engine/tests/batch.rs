use bytes::Bytes;
use millrun_engine::batch::{Batch, Builder, Codec, Invalid, Malformed, Rules, validate};

fn sample(codec: Codec) -> Vec<u8> {
    let mut builder = Builder::default();
    builder.push(2_000, Some(b"key"), Some(&[7; 70_000]), &[(b"twice", Some(b"1")), (b"twice", None)]);
    builder.push(3_000, None, None, &[]);
    builder.push(1_000, Some(b""), Some(b"last"), &[]);
    let mut out = Vec::new();
    builder.finish(codec, None, &mut out);
    out
}

/// Changes a batch as a faulty producer would, with a checksum to match.
fn edited(mut bytes: Vec<u8>, edit: impl FnOnce(&mut Vec<u8>)) -> Bytes {
    edit(&mut bytes);
    let length = bytes.len() as u32 - 12;
    bytes[8..12].copy_from_slice(&length.to_be_bytes());
    let checksum = crc_fast::crc32_iscsi(&bytes[21..]);
    bytes[17..21].copy_from_slice(&checksum.to_be_bytes());
    bytes.into()
}

fn refusal(bytes: impl Into<Bytes>, rules: Rules) -> Invalid {
    validate(&bytes.into(), &rules).unwrap_err()
}

#[test]
fn records_come_back_unchanged_in_every_codec() {
    for codec in Codec::ALL {
        let bytes = sample(codec);
        let batch = Batch::parse(&bytes).unwrap();
        let mut scratch = Vec::new();
        let records: Vec<_> = batch.records(&mut scratch).unwrap().map(Result::unwrap).collect();

        assert_eq!(batch.header.codec(), Ok(codec));
        let places: Vec<_> = records.iter().map(|record| (record.offset, record.timestamp)).collect();
        assert_eq!(places, [(0, 2_000), (1, 3_000), (2, 1_000)]);
        assert_eq!(records[0].value, Some(&[7; 70_000][..]));
        assert_eq!(Vec::from_iter(records[0].headers), [(&b"twice"[..], Some(&b"1"[..])), (b"twice", None)]);
        assert_eq!((records[1].key, records[1].value, records[2].key), (None, None, Some(&b""[..])));
        let valid = validate(&bytes.clone().into(), &Rules::default()).unwrap();
        assert_eq!(valid.header().as_bytes(), batch.header.as_bytes());
    }
}

#[test]
fn an_unset_maximum_timestamp_is_worked_out() {
    for codec in Codec::ALL {
        let valid = validate(&edited(sample(codec), |bytes| bytes[35..43].fill(0xff)), &Rules::default()).unwrap();
        assert_eq!(valid.header().as_bytes()[..], sample(codec)[..61]);
    }
}

#[test]
fn a_topic_can_impose_its_codec() {
    let rules = Rules { recompress: Some((Codec::Zstd, None)), ..Rules::default() };
    for codec in Codec::ALL {
        let valid = validate(&sample(codec).into(), &rules).unwrap();
        assert_eq!(valid.header().as_bytes()[..], sample(Codec::Zstd)[..61]);
    }
}

#[test]
fn each_rule_names_what_broke_it() {
    let (plain, rules) = (|| sample(Codec::None), Rules::default);
    assert_eq!(refusal(plain(), Rules { needs_keys: true, ..rules() }), Invalid::MissingKey(1));
    assert_eq!(refusal(plain(), Rules { timestamps: 1_500..=9_000, ..rules() }), Invalid::Timestamp(2));
    assert!(matches!(refusal(plain(), Rules { size_max: 100, ..rules() }), Invalid::TooLarge { limit: 100, .. }));
    assert!(matches!(refusal(plain().repeat(2), rules()), Invalid::Shape(_)));
    assert!(matches!(refusal(edited(plain(), |bytes| bytes[22] |= 0x20), rules()), Invalid::Shape(_)));
    assert!(matches!(refusal(edited(plain(), |bytes| bytes[60] = 4), rules()), Invalid::Shape(_)));
    assert_eq!(refusal(edited(plain(), |bytes| (bytes[26], bytes[60]) = (3, 4)), rules()), Malformed::Count.into());
    assert_eq!(refusal(edited(plain(), |bytes| bytes[22] = 6), rules()), Malformed::UnknownCodec(6).into());
    assert_eq!(refusal(edited(plain(), |bytes| bytes[16] = 1), rules()), Malformed::Magic(1).into());
    let mut flipped = plain();
    flipped[500] ^= 1;
    assert_eq!(refusal(flipped, rules()), Malformed::Checksum.into());
}

#[test]
fn expansion_stops_at_the_limit_in_every_codec() {
    for codec in &Codec::ALL[1..] {
        let rules = Rules { expanded_size_max: 50_000, ..Rules::default() };
        assert_eq!(refusal(sample(*codec), rules), Malformed::Expands(50_000).into(), "{codec}");
    }
}

#[test]
fn a_body_that_is_cut_short_is_refused_in_every_codec() {
    for codec in Codec::ALL {
        for missing in [1, 2, 4, 5, 9, 20] {
            let cut = edited(sample(codec), |bytes| bytes.truncate(bytes.len() - missing));
            assert!(validate(&cut, &Rules::default()).is_err(), "{codec} less {missing} bytes");
        }
    }
}

#[test]
fn a_thinned_batch_keeps_its_span() {
    let bytes = sample(Codec::Lz4);
    let batch = Batch::parse(&bytes).unwrap();
    let (mut scratch, mut out) = (Vec::new(), Vec::new());
    let first = batch.records(&mut scratch).unwrap().next().unwrap().unwrap();
    batch.thin([first], &mut out);

    let thin = Batch::parse(&out).unwrap();
    assert_eq!(thin.verify(), Ok(()));
    assert_eq!((thin.header.count(), thin.header.end_offset(), thin.header.max_timestamp()), (1, 3, 2_000));
    assert_eq!(thin.records(&mut scratch).unwrap().map(|record| record.unwrap().offset).collect::<Vec<_>>(), [0]);
}
