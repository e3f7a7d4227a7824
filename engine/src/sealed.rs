//! Small files that hold one value: a magic, the value in postcard's encoding, and a CRC-32C of both.

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub fn encode(magic: &[u8], value: &impl Serialize) -> Bytes {
    let mut bytes = postcard::to_extend(value, magic.to_vec()).expect("encoding into memory cannot fail");
    bytes.extend(crc_fast::crc32_iscsi(&bytes).to_le_bytes());
    bytes.into()
}

pub fn decode<T: DeserializeOwned>(magic: &[u8], bytes: &[u8]) -> Option<T> {
    let (checked, checksum) = bytes.split_last_chunk()?;
    let value = checked.strip_prefix(magic).filter(|_| crc_fast::crc32_iscsi(checked).to_le_bytes() == *checksum)?;
    postcard::from_bytes(value).ok()
}
