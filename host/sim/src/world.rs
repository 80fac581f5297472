//! The run on this OS thread, as its tasks reach it.

use crate::settings::RunSettings;
use crate::state::{Alarm, HostWait, State, Task, WakeOn};
use gin_base::error::{Error, ErrorKind, Result, aborted, fail};
use gin_cpu::Suspender;
use gin_device::arch::Position;
use std::cell::{Cell, RefCell, RefMut};
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};

/// The [`State`] of a run, and the task that is running in it.
pub struct World {
    id: WorldId,
    /// No borrow of it is held while a coroutine is resumed or suspended.
    state: RefCell<State>,
    /// There is none between turns, nor while the driver unwinds a task.
    pub running: Cell<Option<Task>>,
    /// That of the kernel thread that ran last.
    pub position: Cell<Position>,
    /// A task that suspends itself must first have arranged its next turn, if it is to have one.
    pub suspender: Suspender,
}

/// A name for a [`World`]. The parts of a communicator keep this in place of a reference, since they must be
/// `Send` and may outlive the run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WorldId(u64);

thread_local! {
    static CURRENT: RefCell<Option<Rc<World>>> = const { RefCell::new(None) };
}

impl WorldId {
    /// The world, if its run is under way on this OS thread.
    pub fn get(self) -> Result<Rc<World>> {
        let current = CURRENT.try_with(|current| current.borrow().clone()).ok().flatten();
        current.filter(|world| world.id == self).ok_or_else(|| {
            Error::new(
                ErrorKind::InvalidInput,
                "a simulated communicator works only within its rank's closure, and on no other thread",
            )
        })
    }
}

impl World {
    /// Runs `body` with a new world as this OS thread's.
    pub fn with_new<R>(settings: RunSettings, body: impl FnOnce(&Rc<Self>) -> R) -> R {
        struct Restore(Option<Rc<World>>);
        impl Drop for Restore {
            fn drop(&mut self) {
                drop(CURRENT.replace(self.0.take()));
            }
        }
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let world = Rc::new(Self {
            id: WorldId(NEXT_ID.fetch_add(1, Ordering::Relaxed)),
            state: RefCell::new(State::new(settings)),
            running: Cell::new(None),
            position: Cell::default(),
            suspender: Suspender::default(),
        });
        let _restore = Restore(CURRENT.replace(Some(world.clone())));
        body(&world)
    }

    pub fn id(&self) -> WorldId {
        self.id
    }

    pub fn state(&self) -> RefMut<'_, State> {
        self.state.borrow_mut()
    }

    /// Simulated time, in nanoseconds.
    pub fn now(&self) -> u64 {
        self.state().scheduler.now()
    }

    /// The process whose host is running. It fails once that host is being unwound.
    pub fn running_host(&self) -> Result<usize> {
        let Some(Task::Host(process)) = self.running.get() else { return Err(aborted()) };
        Ok(process)
    }

    /// As `running_host`, for a call that is about to suspend the host.
    fn suspendable_host(&self) -> Result<usize> {
        let process = self.running_host()?;
        // The driver might later unwind the suspended coroutine, and to unwind twice aborts the program.
        if std::thread::panicking() {
            self.state().outcome.end_during_panic(process);
            fail!(Aborted, "the simulation has ended with a panic");
        }
        Ok(process)
    }

    /// Suspends the running host for at least `delay_ns`.
    pub fn pause_host(&self, delay_ns: u64) -> Result<()> {
        let process = self.suspendable_host()?;
        self.state().scheduler.schedule(Task::Host(process), delay_ns);
        self.suspender.suspend();
        Ok(())
    }

    /// Suspends the running host for one round of a polling loop.
    pub fn pause_polling_host(&self) -> Result<()> {
        let delay_ns = self.state().scheduler.poll_delay();
        self.pause_host(delay_ns)
    }

    /// Suspends the running host until something that it may be waiting for has changed, or until `alarm`.
    pub fn sleep_host(&self, wait: HostWait, alarm: Option<Alarm>) -> Result<()> {
        let process = self.suspendable_host()?;
        let wake_on = if wait == HostWait::Launch { WakeOn::Request } else { WakeOn::Change };
        self.state().hosts[process].wait = Some(wait);
        self.state().scheduler.sleep(Task::Host(process), wake_on, alarm);
        self.suspender.suspend();
        self.state().hosts[process].wait = None;
        Ok(())
    }

    /// Has the running host sleep until `poll` returns a result. `poll` is told whether `limit_ns` has
    /// passed, and must then return one.
    pub fn block_host<T>(
        &self,
        wait: HostWait,
        limit_ns: u64,
        mut poll: impl FnMut(bool) -> Option<Result<T>>,
    ) -> Result<T> {
        let deadline = self.now().saturating_add(limit_ns);
        let means_hang = limit_ns >= self.state().settings.timeout_ns();
        let alarm = (deadline != u64::MAX).then_some(Alarm { time: deadline, means_hang });
        loop {
            let is_late = self.now() >= deadline;
            if let Some(result) = poll(is_late) {
                return result;
            }
            self.sleep_host(wait, alarm)?;
        }
    }
}
