//! Which partition a key belongs in.

/// The partition that the Java client gives a key: by its 32-bit MurmurHash2, with Kafka's seed.
pub fn partition_for(key: &[u8], partitions: u32) -> u32 {
    const SEED: u32 = 0x9747_b28c;
    let stir = |word: u32| word.wrapping_mul(0x5bd1_e995);
    let (words, rest) = key.as_chunks();
    let mut hash = SEED ^ key.len() as u32;
    for word in words.iter().map(|word| stir(u32::from_le_bytes(*word))) {
        hash = stir(hash) ^ stir(word ^ word >> 24);
    }
    if !rest.is_empty() {
        hash = stir(hash ^ rest.iter().rfold(0, |word, &byte| word << 8 | u32::from(byte)));
    }
    hash = stir(hash ^ hash >> 13);
    ((hash ^ hash >> 15) & i32::MAX as u32) % partitions
}

#[cfg(test)]
mod tests {
    #[test]
    fn keys_hash_as_in_the_java_client() {
        for (key, hash) in [("21", -973_932_308), ("abc", 479_470_107), ("foobar", -790_332_482i32)] {
            assert_eq!(super::partition_for(key.as_bytes(), u32::MAX), (hash & i32::MAX) as u32);
        }
    }
}
