//! The secret that a job's members share.

use crate::error::{Result, fail};
use gin_proxy::SetupError;
use hmac::{Hmac, Mac};
use rustix::rand::{GetRandomFlags, getrandom};
use sha2::{Digest as _, Sha256};

const MAX_BYTES: usize = 1024;

pub type Digest = [u8; 32];

/// Where one part ends and the next begins counts too.
pub fn digest(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Digest {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update((part.as_ref().len() as u64).to_le_bytes());
        hash.update(part);
    }
    hash.finalize().into()
}

pub fn random_bytes() -> Result<[u8; 16]> {
    let mut bytes = [0; 16];
    getrandom(&mut bytes, GetRandomFlags::empty())
        .map_err(SetupError::during("asking for random bytes"))?;
    Ok(bytes)
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[derive(Clone)]
pub struct Token {
    text: String,
    guessable: bool,
}

impl Token {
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

    pub fn random() -> Result<Self> {
        Self::given(&hex(&random_bytes()?))
    }

    /// A token for only the job that `identity` names, which may itself be `secret`.
    pub fn narrowed_to(&self, identity: &Digest, secret: bool) -> Self {
        let text = hex(&digest([self.text.as_bytes(), identity]));
        Self { text, guessable: self.guessable && !secret }
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn is_guessable(&self) -> bool {
        self.guessable
    }

    /// What only someone who knows the token can say about `message`.
    pub fn sign(&self, message: &Digest) -> Digest {
        self.mac(message).finalize().into_bytes().into()
    }

    /// Takes as long for a near miss as for a wild guess.
    pub fn verify(&self, message: &Digest, signature: &Digest) -> bool {
        self.mac(message).verify_slice(signature).is_ok()
    }

    fn mac(&self, message: &Digest) -> Hmac<Sha256> {
        // A key of exactly one block cannot be refused.
        let mut key = [0; 64];
        key[..32].copy_from_slice(&digest([&self.text]));
        <Hmac<Sha256> as Mac>::new(&key.into()).chain_update(message)
    }
}
