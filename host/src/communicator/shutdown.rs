//! What happens when a communicator is dropped.

use super::Communicator;
use crate::runtime::Goodbye;
use gin_base::config::Backend;

impl Communicator {
    /// A handle with which a binding's `close` leaves the job, even if a graph or another thread has the runtime.
    #[doc(hidden)]
    pub fn goodbye(&self) -> Goodbye {
        Goodbye::of(&self.runtime)
    }

    /// Shuts this rank down. It is not collective: no step waits for a peer to drop its communicator.
    fn shut_down(&mut self) {
        // In a forked child the work, the threads and the memory are the parent's. It leaks them all.
        if self.runtime.monitor.is_inherited() {
            return;
        }

        // 1. Wait for the work on the communicator's own stream, and log its error if it has one.
        self.stream.drop_now();

        // 2. Leave `gin status`. A failure that has not been dumped yet is dumped first.
        self.status_entry.drop_now();

        // 3. Let go of the windows. The memory of each stays for as long as the application, a launch
        //    or a proxy thread has it.
        self.windows.drop_now();

        // 4. Let go of the runtime. `Runtime::shut_down` then stops the proxies, says goodbye to the
        //    other ranks and frees the memory. If the application still has another stream, a launch or
        //    a graph, that happens when the last of them is dropped. If that is never, the process's exit
        //    says the goodbye.
        let goodbye = self.goodbye();
        self.runtime.drop_now();
        if self.placement.backend != Backend::Sim {
            goodbye.say_by_exit();
        }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.shut_down();
    }
}
