//! Ending long work early, for a caller that lives on after Ctrl-C, as a Python program does.
//!
//! Whatever takes long reads or writes files, so the checks are here and in the engine's loop, and
//! no other function needs an argument for it. A thread without a token is never cancelled.

use std::cell::RefCell;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

thread_local! {
    static TOKEN: RefCell<Option<Token>> = const { RefCell::new(None) };
}

/// Lets one thread end the work of another.
#[derive(Clone, Default)]
pub struct Token(Arc<AtomicBool>);

impl Token {
    /// This thread's, for a thread that it starts. If it has none, one that nobody cancels.
    pub fn current() -> Self {
        TOKEN.with_borrow(Clone::clone).unwrap_or_default()
    }

    /// Makes this thread's [`check`] fail once the token is cancelled.
    pub fn bind_thread(self) {
        TOKEN.set(Some(self));
    }

    /// The work fails at its next check, and commits no further file.
    pub fn cancel(&self) {
        self.0.store(true, Ordering::SeqCst);
    }
}

/// Fails if this thread's work was cancelled. It allocates only then.
pub fn check() -> io::Result<()> {
    let is_cancelled =
        TOKEN.with_borrow(|token| token.as_ref().is_some_and(|it| it.0.load(Ordering::SeqCst)));
    // `ErrorKind::Interrupted` would be tried again.
    if is_cancelled { Err(io::Error::other("the call was cancelled")) } else { Ok(()) }
}
