//! The run on this OS thread, as its coroutines reach it.

use crate::communicator::transport::SimTransport;
use crate::settings::RunSettings;
use crate::state::{Alarm, HostWait, State, Task};
use corosensei::Yielder;
use gin_base::error::{Error, ErrorKind, Result, aborted, fail};
use gin_device::arch::Position;
use gin_proxy::Engine;
use std::cell::{Cell, RefCell, RefMut};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};

/// No borrow is held while a coroutine is resumed or suspended.
pub struct World {
    id: WorldId,
    state: RefCell<State>,
    /// By member and context. They use the state while they step.
    pub engines: RefCell<BTreeMap<(usize, u32), Engine<SimTransport>>>,
    pub running: Cell<Option<Task>>,
    /// The running task's way back to the driver.
    pub yielder: Cell<*const Yielder<(), ()>>,
    /// The running thread's.
    pub position: Cell<Position>,
}

/// What a communicator's parts keep of their world, since they may be sent to other threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WorldId(u64);

thread_local! {
    static CURRENT: RefCell<Option<Rc<World>>> = const { RefCell::new(None) };
}

impl WorldId {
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
    /// Runs `body` with a new world as this thread's.
    pub fn with_new<R>(plan: RunSettings, body: impl FnOnce(&Rc<Self>) -> R) -> R {
        struct Restore(Option<Rc<World>>);
        impl Drop for Restore {
            fn drop(&mut self) {
                drop(CURRENT.replace(self.0.take()));
            }
        }
        static WORLDS: AtomicU64 = AtomicU64::new(0);
        let world = Rc::new(Self {
            id: WorldId(WORLDS.fetch_add(1, Ordering::Relaxed)),
            state: RefCell::new(State::new(plan)),
            engines: RefCell::default(),
            running: Cell::new(None),
            yielder: Cell::new(std::ptr::null()),
            position: Cell::default(),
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

    /// Returns to the driver. The caller has seen to its next turn, if it is to have one.
    pub fn suspend(&self) {
        let yielder = self.yielder.replace(std::ptr::null());
        // SAFETY: a yielder lives as long as its coroutine, which is the one that is running.
        unsafe { yielder.as_ref() }.expect("only a task waits").suspend(());
        self.yielder.set(yielder);
    }

    /// The process whose host is running. It fails once that host is being unwound.
    pub fn host(&self) -> Result<usize> {
        let Some(Task::Host(process)) = self.running.get() else { return Err(aborted()) };
        Ok(process)
    }

    /// As `host`, for a call that is about to wait.
    fn waiting_host(&self) -> Result<usize> {
        let process = self.host()?;
        // Unwinding a coroutine that is in the midst of unwinding would abort the program.
        if std::thread::panicking() {
            self.state().has_ended = true;
            fail!(Aborted, "the simulation has ended with a panic");
        }
        Ok(process)
    }

    /// Lets everyone else run for `delay`.
    pub fn host_pauses(&self, delay: u64) -> Result<()> {
        let process = self.waiting_host()?;
        self.state().schedule(Task::Host(process), delay);
        self.suspend();
        Ok(())
    }

    /// Returns once something has changed, or at the alarm.
    pub fn host_sleeps(&self, wait: HostWait, alarm: Option<Alarm>) -> Result<()> {
        let process = self.waiting_host()?;
        self.state().processes[process].host_wait = Some(wait);
        self.state().put_to_sleep(Task::Host(process), alarm);
        self.suspend();
        self.state().processes[process].host_wait = None;
        Ok(())
    }

    /// Sleeps until `outcome` has one. It is told whether `limit_ns` has passed.
    pub fn host_waits<T>(
        &self,
        wait: HostWait,
        limit_ns: u64,
        mut outcome: impl FnMut(bool) -> Option<Result<T>>,
    ) -> Result<T> {
        let time = self.state().now().saturating_add(limit_ns);
        let alarm = Alarm { time, is_last_resort: limit_ns >= self.state().plan.timeout_ns() };
        loop {
            let is_late = self.state().now() >= time;
            match outcome(is_late) {
                Some(outcome) => return outcome,
                None => self.host_sleeps(wait, (time != u64::MAX).then_some(alarm))?,
            }
        }
    }
}
