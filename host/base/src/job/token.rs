//! The token: the secret that a job's ranks share, and with which they sign the bootstrap handshake.

use crate::error::{Result, fail};
use gin_proxy::SetupError;
use hmac::{Hmac, Mac};
use rustix::rand::{GetRandomFlags, getrandom};
use sha2::{Digest as _, Sha256};

const MAX_BYTES: usize = 1024;

/// A SHA-256 hash or HMAC.
pub type Digest = [u8; 32];

/// Hashes `parts` with their lengths, so that moving bytes from one part to the next changes the hash.
pub fn digest(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Digest {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update((part.as_ref().len() as u64).to_le_bytes());
        hash.update(part);
    }
    hash.finalize().into()
}

/// 128 bits from the kernel's random number generator.
pub fn random_bytes() -> Result<[u8; 16]> {
    let mut bytes = [0; 16];
    getrandom(&mut bytes, GetRandomFlags::empty())
        .map_err(SetupError::during("asking for random bytes"))?;
    Ok(bytes)
}

/// `bytes` in lower-case hexadecimal.
pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// A job's secret.
#[derive(Clone)]
pub struct Token {
    text: String,
    guessable: bool,
}

impl Token {
    /// The token that a user has chosen. It may be empty.
    pub fn given(text: &str) -> Result<Self> {
        if text.len() > MAX_BYTES {
            fail!(
                InvalidInput,
                "the token (GIN_TOKEN) has {} bytes, and the limit is {MAX_BYTES}",
                text.len()
            );
        }
        Ok(Self { text: text.into(), guessable: text.is_empty() })
    }

    /// A new token that nobody can guess.
    pub fn random() -> Result<Self> {
        Self::given(&hex(&random_bytes()?))
    }

    /// Derives a token for only the job that `identity` names. `is_secret` says whether that identity
    /// is itself impossible to guess.
    pub fn narrowed_to(&self, identity: &Digest, is_secret: bool) -> Self {
        let text = hex(&digest([self.text.as_bytes(), identity]));
        Self { text, guessable: self.guessable && !is_secret }
    }

    /// The token itself, to hand to another rank.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Whether it was made from nothing secret.
    pub fn is_guessable(&self) -> bool {
        self.guessable
    }

    /// The HMAC-SHA-256 of `message`, with the token as its key.
    pub fn sign(&self, message: &Digest) -> Digest {
        self.mac(message).finalize().into_bytes().into()
    }

    /// Checks a result of [`sign`](Self::sign), in constant time.
    pub fn verify(&self, message: &Digest, signature: &Digest) -> bool {
        self.mac(message).verify_slice(signature).is_ok()
    }

    fn mac(&self, message: &Digest) -> Hmac<Sha256> {
        // With a key of exactly one block, making the HMAC cannot fail.
        let mut key = [0; 64];
        key[..32].copy_from_slice(&digest([&self.text]));
        <Hmac<Sha256> as Mac>::new(&key.into()).chain_update(message)
    }
}
