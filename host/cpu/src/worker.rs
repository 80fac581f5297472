//! The OS thread that runs one stream's kernels.

use crate::kernel::Kernel;
use crate::queue::Runner;
use crate::scheduler;
use gin_base::backend::Running;
use gin_base::error::{Result, fail};
use gin_proxy::SetupError;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, mpsc};
use std::thread;

/// Runs a stream's kernels on one OS thread. The thread starts with the first launch, and ends once the
/// stream has been dropped and its work is done.
#[derive(Default)]
pub struct Worker {
    /// The way to the thread, once it has started.
    submissions: Mutex<Option<mpsc::Sender<Submission>>>,
}

/// The kernels of one launch or replay.
struct Submission {
    kernels: Vec<Kernel>,
    outcome: Arc<Outcome>,
}

/// How a [`Submission`] has ended, once it has. A kernel's own fault is in its record, and not here.
#[derive(Default)]
struct Outcome(OnceLock<Result<()>>);

impl Running for Outcome {
    fn is_finished(&self) -> bool {
        self.0.get().is_some()
    }

    fn wait(&self) -> Result<()> {
        self.0.wait().clone()
    }
}

impl Runner for Worker {
    unsafe fn start(&self, kernels: Vec<Kernel>) -> Result<Arc<dyn Running>> {
        let mut submissions = self.submissions.lock().unwrap_or_else(PoisonError::into_inner);
        let sender = match &mut *submissions {
            Some(sender) => sender,
            none => none.insert(spawn_thread()?),
        };
        let outcome = Arc::new(Outcome::default());
        if sender.send(Submission { kernels, outcome: outcome.clone() }).is_err() {
            fail!(Internal, "a stream's thread has ended");
        }
        Ok(outcome)
    }
}

fn spawn_thread() -> Result<mpsc::Sender<Submission>> {
    let (sender, receiver) = mpsc::channel();
    let work = move || {
        for Submission { kernels, outcome } in receiver {
            let run_all = || {
                for kernel in kernels {
                    // SAFETY: the caller of `start` keeps the kernels' memory until the outcome is set.
                    unsafe { scheduler::run(kernel) }?;
                }
                Ok(())
            };
            let result = catch_unwind(AssertUnwindSafe(run_all))
                .unwrap_or_else(|_| fail!(Internal, "the CPU backend's scheduler panicked"));
            outcome.0.get_or_init(|| result);
        }
    };
    let spawned = thread::Builder::new().name("gin-stream".into()).spawn(work);
    spawned.map_err(SetupError::during("starting a stream's thread"))?;
    Ok(sender)
}
