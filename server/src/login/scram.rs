//! SCRAM (RFC 5802 and 7677) as Kafka speaks it: the keys that follow from a password, and both sides of a login.
//!
//! As in Kafka, a password is its UTF-8 bytes, with no normalisation, and there is no channel binding.

use std::num::NonZeroU32;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use millrun_engine::access::{Password, Verifier};
use ring::{digest, hmac, pbkdf2};
use subtle::ConstantTimeEq;
use uuid::Uuid;

/// The most that Kafka allows, and so that its clients are known to accept.
pub(super) const ITERATIONS: u32 = 16_384;
/// What a client accepts of any broker: RFC 7677's least, and few enough to end in a moment.
const ITERATIONS_ACCEPTED: std::ops::RangeInclusive<u32> = 4096..=1_000_000;
pub(super) const SALT_BYTES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hash {
    Sha256,
    Sha512,
}

impl Hash {
    pub fn mechanism(self) -> &'static str {
        match self {
            Self::Sha256 => "SCRAM-SHA-256",
            Self::Sha512 => "SCRAM-SHA-512",
        }
    }

    pub(super) fn verifier_in(self, password: &Password) -> &Verifier {
        match self {
            Self::Sha256 => &password.sha256,
            Self::Sha512 => &password.sha512,
        }
    }

    fn algorithms(self) -> (hmac::Algorithm, pbkdf2::Algorithm) {
        match self {
            Self::Sha256 => (hmac::HMAC_SHA256, pbkdf2::PBKDF2_HMAC_SHA256),
            Self::Sha512 => (hmac::HMAC_SHA512, pbkdf2::PBKDF2_HMAC_SHA512),
        }
    }

    pub(super) fn sign(self, key: &[u8], message: &[u8]) -> Vec<u8> {
        hmac::sign(&hmac::Key::new(self.algorithms().0, key), message).as_ref().into()
    }

    fn digest(self, bytes: &[u8]) -> Vec<u8> {
        digest::digest(self.algorithms().0.digest_algorithm(), bytes).as_ref().into()
    }

    /// The client's key, and what a server keeps. Slow on purpose.
    fn derive(self, password: &[u8], salt: Vec<u8>, iterations: u32) -> (Vec<u8>, Verifier) {
        let (signing, stretching) = self.algorithms();
        let mut salted = vec![0; signing.digest_algorithm().output_len()];
        pbkdf2::derive(
            stretching,
            NonZeroU32::new(iterations).unwrap_or(NonZeroU32::MIN),
            &salt,
            password,
            &mut salted,
        );
        let (client_key, server_key) = (self.sign(&salted, b"Client Key"), self.sign(&salted, b"Server Key"));
        let stored_key = self.digest(&client_key);
        (client_key, Verifier { salt, iterations, stored_key, server_key })
    }

    /// With a new salt. Slow on purpose.
    pub fn verifier_for(self, password: &[u8], iterations: u32) -> Verifier {
        let salt = ring::rand::generate::<[u8; SALT_BYTES]>(&ring::rand::SystemRandom::new());
        self.derive(password, salt.expect("the kernel has random bytes").expose().into(), iterations).1
    }

    /// Slow on purpose.
    pub(super) fn verifies(self, verifier: &Verifier, password: &[u8]) -> bool {
        self.derive(password, verifier.salt.clone(), verifier.iterations)
            .1
            .stored_key
            .ct_eq(&verifier.stored_key)
            .into()
    }

    /// Turns the client's key into its proof, and the proof back into the key.
    fn mask(self, bytes: &[u8], verifier: &Verifier, transcript: &str) -> Vec<u8> {
        let signature = self.sign(&verifier.stored_key, transcript.as_bytes());
        bytes.iter().zip(signature).map(|(byte, mask)| byte ^ mask).collect()
    }

    fn server_final(self, verifier: &Verifier, transcript: &str) -> String {
        format!("v={}", BASE64_STANDARD.encode(self.sign(&verifier.server_key, transcript.as_bytes())))
    }
}

/// The values of a message's first attributes, which must have these names.
fn attributes<'a, const N: usize>(message: &'a str, names: [&str; N]) -> Option<[&'a str; N]> {
    let values = message.split(',').zip(names).map(|(attribute, name)| attribute.strip_prefix(name)?.strip_prefix('='));
    values.collect::<Option<Vec<_>>>()?.try_into().ok()
}

fn fresh_nonce() -> String {
    Uuid::new_v4().simple().to_string()
}

/// A client's first message.
pub(crate) struct Hello<'a> {
    pub name: &'a str,
    header: &'a str,
    bare: &'a str,
    nonce: &'a str,
}

/// A server that waits for a client's proof.
pub(crate) struct Challenge<'a> {
    hello: Hello<'a>,
    hash: Hash,
    verifier: Verifier,
    nonce: String,
    pub message: String,
}

impl<'a> Hello<'a> {
    /// None also if it asks for channel binding, or to act as somebody else.
    pub fn parse(message: &'a [u8]) -> Option<Self> {
        let message = str::from_utf8(message).ok()?;
        let (acts_as, bare) = message.strip_prefix("n,").or(message.strip_prefix("y,"))?.split_once(',')?;
        let [name, nonce] = attributes(bare, ["n", "r"])?;
        let header = &message[..message.len() - bare.len()];
        (acts_as.is_empty() || acts_as.strip_prefix("a=") == Some(name)).then_some(Self { name, header, bare, nonce })
    }

    pub fn challenge(self, hash: Hash, verifier: Verifier) -> Challenge<'a> {
        let nonce = format!("{}{}", self.nonce, fresh_nonce());
        let message = format!("r={nonce},s={},i={}", BASE64_STANDARD.encode(&verifier.salt), verifier.iterations);
        Challenge { hello: self, hash, verifier, nonce, message }
    }
}

impl Challenge<'_> {
    /// The server's last message, if the client's proves that it has the password.
    pub fn judge(&self, answer: &[u8]) -> Option<String> {
        let Self { hello, hash, verifier, .. } = self;
        let (answer, proof) = str::from_utf8(answer).ok()?.rsplit_once(",p=")?;
        let [binding, nonce] = attributes(answer, ["c", "r"])?;
        let transcript = format!("{},{},{answer}", hello.bare, self.message);
        let client_key = hash.mask(&BASE64_STANDARD.decode(proof).ok()?, verifier, &transcript);
        let is_proven = bool::from(hash.digest(&client_key).ct_eq(&verifier.stored_key));
        // librdkafka before 2.6.1 sends its own nonce a second time in front.
        let is_ours = nonce.ends_with(&self.nonce) && binding == BASE64_STANDARD.encode(hello.header);
        (is_proven && is_ours).then(|| hash.server_final(verifier, &transcript))
    }
}

/// The other side.
pub struct Client {
    hash: Hash,
    nonce: String,
    bare: String,
}

impl Client {
    pub fn new(hash: Hash, name: &str) -> Self {
        let nonce = fresh_nonce();
        Self { hash, bare: format!("n={},r={nonce}", name.replace('=', "=3D").replace(',', "=2C")), nonce }
    }

    pub fn hello(&self) -> String {
        format!("n,,{}", self.bare)
    }

    /// The answer to a challenge, and what a server that knows the password will say to it. Slow on purpose.
    pub fn answer(&self, challenge: &[u8], password: &[u8]) -> Option<(String, String)> {
        let challenge = str::from_utf8(challenge).ok()?;
        let [nonce, salt, iterations] = attributes(challenge, ["r", "s", "i"])?;
        let iterations = iterations.parse().ok().filter(|count| ITERATIONS_ACCEPTED.contains(count))?;
        let (client_key, verifier) = self.hash.derive(password, BASE64_STANDARD.decode(salt).ok()?, iterations);
        let transcript = format!("{},{challenge},c=biws,r={nonce}", self.bare);
        let proof = BASE64_STANDARD.encode(self.hash.mask(&client_key, &verifier, &transcript));
        let messages = (format!("c=biws,r={nonce},p={proof}"), self.hash.server_final(&verifier, &transcript));
        nonce.starts_with(&self.nonce).then_some(messages)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_sides_agree_with_the_example_of_rfc_7677() {
        const NONCE: &str = "rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0";
        const SALT: &str = "W22ZaJ0SNY7soEsUEjb6gQ==";
        let message = format!("r={NONCE},s={SALT},i=4096");
        let answer = format!("c=biws,r={NONCE},p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ=");
        let last = "v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=".to_owned();

        let hash = Hash::Sha256;
        let client = Client { hash, nonce: NONCE[..20].into(), bare: format!("n=user,r={}", &NONCE[..20]) };
        assert_eq!(client.answer(message.as_bytes(), b"pencil"), Some((answer.clone(), last.clone())));

        let (hello, verifier) = (client.hello(), hash.derive(b"pencil", BASE64_STANDARD.decode(SALT).unwrap(), 4096).1);
        let fresh = Hello::parse(hello.as_bytes()).unwrap().challenge(hash, verifier);
        assert_eq!(fresh.judge(answer.as_bytes()), None, "an answer to another challenge");
        assert_eq!(Challenge { nonce: NONCE.into(), message, ..fresh }.judge(answer.as_bytes()), Some(last));
    }

    #[test]
    fn nobody_acts_as_somebody_else() {
        let is_taken = |hello: &str| Hello::parse(hello.as_bytes()).is_some();
        assert!(is_taken("n,a=ann,n=ann,r=x") && is_taken("y,,n=ann,r=x,extension=1"));
        assert!(
            !["n,a=root,n=ann,r=x", "p=tls-unique,,n=ann,r=x", "n,,m=1,n=ann,r=x", "n,,n=ann", ""]
                .into_iter()
                .any(is_taken)
        );
    }
}
