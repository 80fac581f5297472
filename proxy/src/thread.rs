//! The proxy thread, which steps an engine and runs the host's tasks between steps.

use crate::engine::Engine;
use crate::error::{SetupError, TransferError};
use crate::health::Health;
use crate::transport::Transport;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// A proxy that may sleep does so once it has been idle for this long.
const SLEEP_AFTER: Duration = Duration::from_millis(2);
/// How long it then sleeps between steps.
const SLEEP_INTERVAL: Duration = Duration::from_micros(150);
/// How many steps it takes before it reads the clock and checks for tasks again.
const STEPS_PER_TASK_CHECK: u32 = 64;

/// How a proxy thread behaves when it has no work.
#[derive(Clone, Copy, Debug)]
pub struct Idle {
    /// Never sleep.
    pub spin: bool,
    /// Yield after every empty step, because the kernels need the same cores.
    pub share_cores: bool,
}

/// A call that the thread repeats between steps until it returns true.
type Task<T> = Box<dyn FnMut(&mut Engine<T>) -> bool + Send>;

/// A running proxy thread. Dropping it stops the thread.
pub struct Proxy<T: Transport> {
    tasks: Option<Sender<Task<T>>>,
    thread: Option<JoinHandle<()>>,
}

impl<T: Transport + Send + 'static> Proxy<T> {
    pub fn spawn(
        name: String,
        engine: Engine<T>,
        idle: Idle,
        health: Arc<Health>,
    ) -> Result<Self, SetupError> {
        let (tasks, new_tasks) = mpsc::channel();
        let thread = thread::Builder::new()
            .name(name)
            .spawn(move || {
                let _abort_on_panic = AbortOnPanic(health);
                run(engine, &new_tasks, idle);
            })
            .map_err(SetupError::during("starting a proxy thread"))?;
        Ok(Self { tasks: Some(tasks), thread: Some(thread) })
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
        if let (Some(tasks), Some(thread)) = (&self.tasks, &self.thread) {
            // Both sends fail only if the other side is gone, which the channels then show.
            let _ = tasks.send(Box::new(move |engine| {
                let Some(answer) = task(engine) else { return false };
                let _ = reply.send(answer);
                true
            }));
            thread.thread().unpark();
        }
        answer
    }
}

impl<T: Transport> Drop for Proxy<T> {
    fn drop(&mut self) {
        self.tasks = None;
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            let _ = thread.join(); // `AbortOnPanic` has reported a panic.
        }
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

fn run<T: Transport>(mut engine: Engine<T>, new_tasks: &Receiver<Task<T>>, idle: Idle) {
    let started = Instant::now();
    let mut tasks: Vec<Task<T>> = Vec::new();
    let mut last_work = Duration::ZERO;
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

        let may_sleep = !idle.spin && now - last_work >= SLEEP_AFTER;
        let mut worked = false;
        let steps = if may_sleep { 1 } else { STEPS_PER_TASK_CHECK };
        for _ in 0..steps {
            if engine.progress(now) {
                worked = true;
            } else if idle.share_cores {
                break;
            } else {
                std::hint::spin_loop();
            }
        }
        if worked {
            last_work = now;
        } else if may_sleep {
            thread::park_timeout(SLEEP_INTERVAL);
            continue;
        }
        // With a core of its own, the proxy yields only once a reply is no longer likely.
        if idle.share_cores || now - last_work >= SLEEP_INTERVAL {
            thread::yield_now();
        }
    }
}
