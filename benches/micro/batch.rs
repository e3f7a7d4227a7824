//! What every produced batch goes through.

use std::hint::black_box;

use bytes::Bytes;
use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use millrun_engine::batch::{Batch, Builder, Codec, Rules, validate};

const PLAIN_BYTES: usize = 256 << 10;

fn lines(line_bytes: usize) -> Vec<Vec<u8>> {
    let mut dice = fastrand::Rng::with_seed(1);
    let words = ["GET ", "POST ", "/orders/", "/users/", "status=200 ", "status=404 ", "took="];
    let mut line = || {
        let mut text = String::new();
        while text.len() < line_bytes {
            text += &format!("{}{} ", dice.choice(words).unwrap(), dice.u16(..500));
        }
        text.as_bytes()[..line_bytes].to_vec()
    };
    (0..PLAIN_BYTES / line_bytes).map(|_| line()).collect()
}

fn build(lines: &[Vec<u8>], codec: Codec) -> Bytes {
    let (mut builder, mut out) = (Builder::default(), Vec::new());
    lines.iter().for_each(|line| builder.push(0, None, Some(line), &[]));
    builder.finish(codec, None, &mut out);
    out.into()
}

fn batches(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("batch");
    group.throughput(Throughput::Bytes(PLAIN_BYTES as u64));
    let (short, rules) = (lines(64), Rules::default());
    for codec in Codec::ALL {
        let bytes = build(&short, codec);
        group.bench_function(format!("validate/64B/{codec}"), |b| {
            b.iter(|| validate(black_box(&bytes), &rules).unwrap())
        });
    }
    let long = build(&lines(1024), Codec::None);
    group.bench_function("validate/1KiB/none", |b| b.iter(|| validate(black_box(&long), &rules).unwrap()));
    group.bench_function("checksum", |b| b.iter(|| Batch::parse(black_box(&long)).unwrap().verify().unwrap()));
    group.bench_function("build/64B", |b| b.iter(|| build(black_box(&short), Codec::None)));
}

criterion_group!(benches, batches);
criterion_main!(benches);
