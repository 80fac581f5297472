//! How rank 0 and another rank show each other that they know the token, without sending it.
//!
//! Rank 0 speaks first, so a rank that reaches some other service says nothing to it. These
//! messages have the same layout in every release.

use gin_base::error::{ErrorKind, Result};
use gin_base::job::{Digest, Job, digest, random_bytes};
use serde::{Deserialize, Serialize};

/// The longest message before admission.
pub const MAX_FRAME: usize = 256;
const MAGIC: [u8; 6] = *b"gin-rt";

/// From rank 0, to whoever connects.
#[derive(Serialize, Deserialize)]
pub struct Challenge {
    magic: [u8; 6],
    nonce: [u8; 16],
}

/// Who a rank says it is.
#[derive(Serialize, Deserialize)]
pub struct Claim {
    pub version: String,
    pub world: usize,
    pub rank: usize,
    pub instance: [u8; 16],
    nonce: [u8; 16],
}

/// A rank's answer to the challenge.
#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub claim: Claim,
    signature: Digest,
}

/// Rank 0's answer to that.
#[derive(Serialize, Deserialize)]
pub enum Answer {
    OtherToken,
    Member { signature: Digest, verdict: Result<(), (ErrorKind, String)> },
}

/// All that one handshake has said. Each side signs it under its own name.
pub struct Transcript(Digest);

impl Challenge {
    pub fn new() -> Result<Self> {
        Ok(Self { magic: MAGIC, nonce: random_bytes()? })
    }

    pub fn is_ours(&self) -> bool {
        self.magic == MAGIC
    }

    /// `choice` is the port's place among those of the root. With it signed, whoever holds one of
    /// the other ports cannot pass a handshake on to rank 0.
    fn transcript(&self, choice: usize, claim: &Claim) -> Transcript {
        let numbers = [choice, claim.world, claim.rank].map(|number| (number as u64).to_le_bytes());
        let version = claim.version.as_bytes();
        let numbers = numbers.as_flattened();
        Transcript(digest([&self.nonce, &claim.nonce, &claim.instance, version, numbers]))
    }

    pub fn answer(&self, job: &Job, choice: usize) -> Result<(Hello, Transcript)> {
        let claim = Claim {
            version: env!("CARGO_PKG_VERSION").into(),
            world: job.world,
            rank: job.rank,
            instance: job.instance,
            nonce: random_bytes()?,
        };
        let transcript = self.transcript(choice, &claim);
        Ok((
            Hello { claim, signature: job.token.sign(&transcript.as_seen_by(b"rank")) },
            transcript,
        ))
    }

    /// Rank 0's own signature, if `hello` comes from a member.
    pub fn countersign(&self, job: &Job, choice: usize, hello: &Hello) -> Option<Digest> {
        let transcript = self.transcript(choice, &hello.claim);
        let member = job.token.verify(&transcript.as_seen_by(b"rank"), &hello.signature);
        member.then(|| job.token.sign(&transcript.as_seen_by(b"root")))
    }
}

impl Transcript {
    fn as_seen_by(&self, side: &[u8]) -> Digest {
        digest([side, &self.0])
    }

    pub fn is_signed_by_root(&self, job: &Job, signature: &Digest) -> bool {
        job.token.verify(&self.as_seen_by(b"root"), signature)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signature_holds_for_one_side_of_one_handshake_on_one_port() {
        let jobs = Job::local_processes(2).unwrap();
        let challenge = Challenge::new().unwrap();
        let (mut hello, transcript) = challenge.answer(&jobs[1], 0).unwrap();
        let signature = challenge.countersign(&jobs[0], 0, &hello).unwrap();
        assert!(transcript.is_signed_by_root(&jobs[1], &signature));

        assert!(!transcript.is_signed_by_root(&jobs[1], &hello.signature));
        assert!(!challenge.answer(&jobs[1], 0).unwrap().1.is_signed_by_root(&jobs[1], &signature));
        assert!(Challenge::new().unwrap().countersign(&jobs[0], 0, &hello).is_none());
        assert!(challenge.countersign(&jobs[0], 1, &hello).is_none());
        hello.claim.rank = 2;
        assert!(challenge.countersign(&jobs[0], 0, &hello).is_none());
    }
}
