//! The proxy thread, which steps an engine and runs the host's tasks between steps.

use crate::activity::{Activity, Waker};
use crate::engine::Engine;
use crate::error::{SetupError, TransferError};
use crate::health::Health;
use crate::pacing::{Idle, Pacing, Pause};
use crate::transport::{NAP, Transport};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Instant;

/// How many steps it takes before it reads the clock and checks for tasks again.
const STEPS_PER_TASK_CHECK: u32 = 64;

/// A call that the thread repeats between steps until it returns true.
type Task<T> = Box<dyn FnMut(&mut Engine<T>) -> bool + Send>;

/// A running proxy thread. Dropping it stops the thread.
pub struct Proxy<T: Transport> {
    /// `None` once it has been stopped.
    running: Mutex<Option<ProxyThread<T>>>,
    waker: Arc<Waker>,
}

/// The thread, which runs until the sender of its tasks is dropped.
struct ProxyThread<T: Transport> {
    tasks: Sender<Task<T>>,
    thread: JoinHandle<()>,
}

impl<T: Transport + Send + 'static> Proxy<T> {
    pub fn spawn(
        name: String,
        engine: Engine<T>,
        idle: Idle,
        health: Arc<Health>,
    ) -> Result<Self, SetupError> {
        let (tasks, new_tasks) = mpsc::channel();
        let waker = health.activity.new_waker()?;
        let thread_waker = waker.clone();
        let thread = thread::Builder::new()
            .name(name)
            .spawn(move || {
                let _abort_on_panic = AbortOnPanic(health.clone());
                run(engine, &new_tasks, idle, &health.activity, &thread_waker);
            })
            .map_err(SetupError::during("starting a proxy thread"))?;
        Ok(Self { running: Mutex::new(Some(ProxyThread { tasks, thread })), waker })
    }

    /// Confines the thread to `cpus`. It is an error if the kernel withholds any of them.
    pub fn pin(&self, cpus: &[usize]) -> Result<(), SetupError> {
        let cpus = cpus.to_vec();
        let answer = self.ask(move |_| Some(pin_this_thread(&cpus))).recv();
        answer.unwrap_or_else(|_| Err(SetupError("the proxy thread has stopped".into())))
    }

    /// Has the thread call `task` between steps until it returns an answer. The returned channel
    /// closes if the thread has died.
    pub fn ask<R: Send + 'static>(
        &self,
        mut task: impl FnMut(&mut Engine<T>) -> Option<R> + Send + 'static,
    ) -> Receiver<R> {
        let (reply, answer) = mpsc::channel();
        if let Some(ProxyThread { tasks, .. }) = &*self.running() {
            // Both sends fail only if the other side is gone, which the channels then show.
            let _ = tasks.send(Box::new(move |engine| {
                let Some(answer) = task(engine) else { return false };
                let _ = reply.send(answer);
                true
            }));
            self.waker.wake();
        }
        answer
    }
}

impl<T: Transport> Proxy<T> {
    fn running(&self) -> MutexGuard<'_, Option<ProxyThread<T>>> {
        self.running.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns once the thread has sent its last acknowledgements and closed its transport.
    pub fn stop(&self) {
        let mut running = self.running();
        if let Some(ProxyThread { tasks, thread }) = running.take() {
            drop(tasks);
            self.waker.wake();
            let _ = thread.join(); // `AbortOnPanic` has reported a panic.
        }
    }
}

impl<T: Transport> Drop for Proxy<T> {
    fn drop(&mut self) {
        self.stop();
    }
}

fn pin_this_thread(cpus: &[usize]) -> Result<(), SetupError> {
    let mut wanted = CpuSet::new();
    for &cpu in cpus.iter().filter(|&&cpu| cpu < CpuSet::MAX_CPU) {
        wanted.set(cpu);
    }
    // The kernel silently drops the cores that it will not grant, unless it would drop them all.
    let granted = match sched_setaffinity(None, &wanted).and_then(|()| sched_getaffinity(None)) {
        Err(rustix::io::Errno::INVAL) => CpuSet::new(),
        other => other.map_err(|why| SetupError(format!("sched_setaffinity: {why}")))?,
    };
    match cpus.iter().find(|&&cpu| cpu >= CpuSet::MAX_CPU || !granted.is_set(cpu)) {
        Some(cpu) => Err(SetupError(format!(
            "core {cpu} does not exist, is offline or is outside this process's cpuset"
        ))),
        None => Ok(()),
    }
}

/// A guard that aborts the communicator if the proxy thread panics, so that no kernel waits for it.
struct AbortOnPanic(Arc<Health>);

impl Drop for AbortOnPanic {
    fn drop(&mut self) {
        if thread::panicking() {
            self.0.record_error(&Arc::new(TransferError::Internal("its thread panicked".into())));
            self.0.abort();
        }
    }
}

fn run<T: Transport>(
    mut engine: Engine<T>,
    new_tasks: &Receiver<Task<T>>,
    idle: Idle,
    activity: &Activity,
    waker: &Waker,
) {
    let started = Instant::now();
    let mut tasks: Vec<Task<T>> = Vec::new();
    let mut pacing = Pacing::new(idle);
    let mut has_slept = false;
    let mut woke_for_sockets = false;
    loop {
        let now = started.elapsed();
        loop {
            match new_tasks.try_recv() {
                Ok(task) => tasks.push(task),
                Err(TryRecvError::Empty) => break,
                Err(TryRecvError::Disconnected) => return,
            }
        }
        tasks.retain_mut(|task| !task(&mut engine));

        // This is read before the rings, so that they have all that a kernel posted before it ended.
        let kernels = activity.kernels();
        if has_slept {
            engine.dispatcher().transport().listen_to_all();
        }
        let mut worked = false;
        let steps = if has_slept { 1 } else { STEPS_PER_TASK_CHECK };
        for _ in 0..steps {
            if engine.progress(now) {
                worked = true;
            } else if idle.share_cores {
                break;
            } else {
                std::hint::spin_loop();
            }
        }

        let pause = pacing.next(now, worked, kernels);
        has_slept = matches!(pause, Pause::Sleep(_));
        match pause {
            Pause::None => {}
            Pause::Yield => thread::yield_now(),
            // A socket that is readable and gives no work would end every sleep at once.
            Pause::Sleep(_) if woke_for_sockets => _ = waker.sleep(None, Some(NAP)),
            Pause::Sleep(limit) => {
                let for_tasks = (!tasks.is_empty()).then_some(NAP);
                let sleep = engine.sleep();
                let limit = [limit, for_tasks, sleep.limit].into_iter().flatten().min();
                woke_for_sockets = waker.sleep(sleep.sockets, limit);
                continue;
            }
        }
        woke_for_sockets = false;
    }
}
