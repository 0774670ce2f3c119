//! Cancellation, for a caller that keeps running after Ctrl-C, as a Python program does.
//!
//! All slow work reads files, writes files or runs the engine, so those check a thread-local token,
//! and no other function needs an argument for it. A thread without a token is never cancelled.

use std::cell::RefCell;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

thread_local! {
    static TOKEN: RefCell<Option<Token>> = const { RefCell::new(None) };
}

/// Lets one thread cancel the work of another.
#[derive(Clone, Default)]
pub struct Token(Arc<AtomicBool>);

impl Token {
    /// This thread's token, to pass to a thread that it spawns, or a fresh one if it has none.
    pub fn current() -> Self {
        TOKEN.with_borrow(Clone::clone).unwrap_or_default()
    }

    /// Makes this thread's [`check`] fail once the token is cancelled.
    pub fn bind_thread(self) {
        TOKEN.set(Some(self));
    }

    /// Makes the work fail at its next check. It commits no further file.
    pub fn cancel(&self) {
        self.0.store(true, Ordering::SeqCst);
    }
}

/// Fails if this thread's work was cancelled. It allocates only then.
pub fn check() -> io::Result<()> {
    let is_cancelled =
        TOKEN.with_borrow(|token| token.as_ref().is_some_and(|it| it.0.load(Ordering::SeqCst)));
    // Not `ErrorKind::Interrupted`, which callers would retry.
    if is_cancelled { Err(io::Error::other("the call was cancelled")) } else { Ok(()) }
}
