//! Which launches were given which memory, so that the host's own accesses can wait for them.
//!
//! Launches are frequent and have many arguments, while accesses are rare. So a launch adds one entry to a
//! list of the whole process, and an access searches that.

use gin_base::backend::Running;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

/// A launch or a replay, and the address of each `Storage` that it keeps alive.
struct User {
    /// It is dropped only after it has ended.
    launch: Weak<dyn Running>,
    storages: Vec<usize>,
}

fn users() -> MutexGuard<'static, Vec<User>> {
    static USERS: Mutex<Vec<User>> = Mutex::new(Vec::new());
    USERS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Records that `launch` was given `storages`.
pub(crate) fn note_launch<S>(launch: &Arc<dyn Running>, storages: &[Arc<S>]) {
    let storages = storages.iter().map(|storage| Arc::as_ptr(storage).addr()).collect();
    let user = User { launch: Arc::downgrade(launch), storages };
    let mut users = users();
    if users.len() == users.capacity() {
        forget_dropped(&mut users);
        let kept = users.len();
        users.reserve(kept); // So that the next search is as far away as it is long.
    }
    users.push(user);
}

/// The launches that were given `storage`, and have not been dropped.
pub(super) fn launches_with<S>(storage: &S) -> Vec<Arc<dyn Running>> {
    let address = std::ptr::from_ref(storage).addr();
    let mut users = users();
    forget_dropped(&mut users);
    let matching = users.iter().filter(|user| user.storages.contains(&address));
    matching.filter_map(|user| user.launch.upgrade()).collect()
}

fn forget_dropped(users: &mut Vec<User>) {
    users.retain(|user| user.launch.strong_count() != 0);
}
