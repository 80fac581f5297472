//! Scoped atomic operations on a buffer's elements.

use crate::arch::{self, Scope, Update, atomic32, atomic64};
use crate::observe::{self, KernelEvent};
use bytemuck::{Pod, cast};
use core::panic::Location;
use core::sync::atomic::Ordering;

/// How a type maps to atomic instructions. Users cannot name it, so the public traits are sealed.
pub trait Bits: Pod {
    const ADD: Update;
    const MIN: Update;
    const MAX: Update;
}

/// The types that have atomic operations: 32- and 64-bit integers and floats.
pub trait AtomicValue: Bits {}

/// The integers among the [`AtomicValue`]s.
pub trait AtomicInteger: AtomicValue {}

macro_rules! atomic_types {
    ($($type:ty),+: $add:ident, $min:ident, $max:ident) => {$(
        impl Bits for $type {
            const ADD: Update = Update::$add;
            const MIN: Update = Update::$min;
            const MAX: Update = Update::$max;
        }
        impl AtomicValue for $type {}
    )+};
}

atomic_types!(u32, u64, usize: Add, Min, Max);
atomic_types!(i32, i64: Add, MinSigned, MaxSigned);
atomic_types!(f32, f64: AddFloat, Min, Max);
impl AtomicInteger for u32 {}
impl AtomicInteger for u64 {}
impl AtomicInteger for usize {}
impl AtomicInteger for i32 {}
impl AtomicInteger for i64 {}

/// Calls `$function` of the atomics of `T`'s width on `$self`'s element.
macro_rules! by_width {
    ($self:ident.$function:ident($($how:ident,)? [$($value:expr),*])) => {
        // SAFETY: `new` was promised a live, aligned element, and the width is `T`'s.
        unsafe {
            if size_of::<T>() == 4 {
                cast(atomic32::$function($self.at.cast(), $($how,)? $(cast($value),)* $self.scope))
            } else {
                cast(atomic64::$function($self.at.cast(), $($how,)? $(cast($value),)* $self.scope))
            }
        }
    };
}

/// One element, accessed atomically within a [`Scope`]. See [`Buffer::atomic`](super::Buffer::atomic).
///
/// Orderings mean what they do in `core::sync::atomic`. A half that cannot apply, such as the
/// release of a load, is ignored.
#[derive(Clone, Copy, Debug)]
pub struct Atomic<T> {
    at: *mut T,
    scope: Scope,
}

impl<T: AtomicValue> Atomic<T> {
    /// # Safety
    /// `at` is aligned, and live until the launch ends.
    #[inline(always)]
    pub(super) unsafe fn new(at: *mut T, scope: Scope) -> Self {
        Self { at, scope }
    }

    /// Puts the fences of `order` around a relaxed access. Their partners are the caller's.
    #[inline(always)]
    fn ordered<R>(self, order: Ordering, access: impl FnOnce() -> R) -> R {
        arch::preempt();
        match order {
            Ordering::Relaxed | Ordering::Acquire => {}
            Ordering::Release | Ordering::AcqRel => arch::fence_release(self.scope),
            _ => arch::fence_sequential(self.scope),
        }
        let result = access();
        if !matches!(order, Ordering::Relaxed | Ordering::Release) {
            arch::fence_acquire(self.scope);
        }
        result
    }

    #[inline(always)]
    #[track_caller]
    fn update(self, how: Update, value: T, order: Ordering) -> T {
        let old = self.ordered(order, || by_width!(self.update(how, [value])));
        self.note(true, true, order);
        old
    }

    #[inline(always)]
    #[track_caller]
    fn note(self, reads: bool, writes: bool, order: Ordering) {
        let address = self.at as u64;
        let len = size_of::<T>() as u64;
        let at = Location::caller();
        observe::note(|| KernelEvent::Atomic { address, len, reads, writes, order, at });
    }

    /// Reads the element.
    #[inline(always)]
    #[track_caller]
    pub fn load(self, order: Ordering) -> T {
        let value = match order {
            Ordering::Relaxed | Ordering::Release => {
                self.ordered(Ordering::Relaxed, || by_width!(self.load([])))
            }
            Ordering::Acquire | Ordering::AcqRel => {
                self.ordered(Ordering::Relaxed, || by_width!(self.load_acquire([])))
            }
            _ => self.ordered(order, || by_width!(self.load([]))),
        };
        self.note(true, false, order);
        value
    }

    /// Writes the element.
    #[inline(always)]
    #[track_caller]
    pub fn store(self, value: T, order: Ordering) {
        let () = self.ordered(order, || by_width!(self.store([value])));
        self.note(false, true, order);
    }

    /// Writes the element and returns its previous value.
    #[inline(always)]
    #[track_caller]
    pub fn swap(self, value: T, order: Ordering) -> T {
        self.update(Update::Swap, value, order)
    }

    /// Writes `new` if the element has the bits of `current`. Either way it returns the previous
    /// value.
    #[inline(always)]
    #[track_caller]
    pub fn compare_exchange(self, current: T, new: T, order: Ordering) -> Result<T, T> {
        let old: T = self.ordered(order, || by_width!(self.compare_swap([current, new])));
        let same = if size_of::<T>() == 4 {
            cast::<T, u32>(old) == cast::<T, u32>(current)
        } else {
            cast::<T, u64>(old) == cast::<T, u64>(current)
        };
        self.note(true, same, order);
        if same { Ok(old) } else { Err(old) }
    }

    /// Adds, wrapping for integers, and returns the previous value.
    #[inline(always)]
    #[track_caller]
    pub fn fetch_add(self, value: T, order: Ordering) -> T {
        self.update(T::ADD, value, order)
    }
}

impl Atomic<u64> {
    /// A relaxed addition that the thread does not wait for. A GPU waits for a 64-bit `fetch_add` even
    /// if its result is unused, since it has to emulate the instruction in shared memory.
    #[doc(hidden)]
    #[inline(always)]
    #[track_caller]
    pub fn add_without_waiting(self, value: u64) {
        #[cfg(target_arch = "nvptx64")]
        if self.is_global() {
            // SAFETY: a live, aligned element in global memory.
            return unsafe { arch::add_global(self.at, value) };
        }
        self.fetch_add(value, Ordering::Relaxed);
    }

    /// A relaxed `fetch_add` that the thread waits for only where it uses the result.
    #[doc(hidden)]
    #[inline(always)]
    #[track_caller]
    pub fn start_fetch_add(self, value: u64) -> u64 {
        #[cfg(target_arch = "nvptx64")]
        if self.is_global() {
            // SAFETY: a live, aligned element in global memory.
            return unsafe { &*self.at.cast::<arch::Word>() }.fetch_add(value, self.scope);
        }
        self.fetch_add(value, Ordering::Relaxed)
    }

    /// Whether the element is in global memory, as any is that is not in shared memory.
    #[doc(hidden)]
    #[inline(always)]
    pub fn is_global(self) -> bool {
        let (shared, shared_bytes) = arch::dynamic_shared_memory();
        self.at.addr().wrapping_sub(shared.addr()) >= shared_bytes
    }
}

impl<T: AtomicInteger> Atomic<T> {
    /// Keeps the lesser value and returns the previous one.
    #[inline(always)]
    #[track_caller]
    pub fn fetch_min(self, value: T, order: Ordering) -> T {
        self.update(T::MIN, value, order)
    }

    /// Keeps the greater value and returns the previous one.
    #[inline(always)]
    #[track_caller]
    pub fn fetch_max(self, value: T, order: Ordering) -> T {
        self.update(T::MAX, value, order)
    }

    /// Bitwise and. Returns the previous value.
    #[inline(always)]
    #[track_caller]
    pub fn fetch_and(self, value: T, order: Ordering) -> T {
        self.update(Update::And, value, order)
    }

    /// Bitwise or. Returns the previous value.
    #[inline(always)]
    #[track_caller]
    pub fn fetch_or(self, value: T, order: Ordering) -> T {
        self.update(Update::Or, value, order)
    }

    /// Bitwise exclusive or. Returns the previous value.
    #[inline(always)]
    #[track_caller]
    pub fn fetch_xor(self, value: T, order: Ordering) -> T {
        self.update(Update::Xor, value, order)
    }
}
