//! HTTP bodies as blocking streams. A slow client holds up all others, so each has a deadline.

use std::io::{self, Read, Write};
use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use http_body_util::BodyExt;
use http_body_util::channel::{Channel, Sender};
use tokio::runtime::Handle;
use tokio::time::{Instant, timeout, timeout_at};

pub(super) const PIECE_BYTES: usize = 32 << 10;

/// A body may take this long, and then as long as it keeps up this rate.
const GRACE: Duration = Duration::from_secs(10);
const LEAST_BYTES_PER_SECOND: u32 = 32 << 10;

struct Deadline(Instant);

impl Deadline {
    fn start() -> Self {
        Self(Instant::now() + GRACE)
    }

    fn wait<T>(&self, work: impl Future<Output = T>) -> io::Result<T> {
        let done = Handle::current().block_on(timeout_at(self.0, work));
        done.map_err(|_| io::Error::new(io::ErrorKind::TimedOut, "the body came too slowly"))
    }

    /// A fast start does not buy a long stall.
    fn credit(&mut self, bytes: usize) {
        let earned = Duration::from_secs(bytes as u64) / LEAST_BYTES_PER_SECOND;
        self.0 = (self.0 + earned).min(Instant::now() + GRACE);
    }
}

pub(super) struct BodyReader {
    body: Body,
    piece: Bytes,
    deadline: Deadline,
}

impl BodyReader {
    pub fn new(body: Body) -> Self {
        Self { body, piece: Bytes::new(), deadline: Deadline::start() }
    }

    pub fn into_rest(self) -> Body {
        if self.deadline.0 > Instant::now() { self.body } else { Body::empty() }
    }
}

impl Read for BodyReader {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        while self.piece.is_empty() {
            let Some(frame) = self.deadline.wait(self.body.frame())? else { return Ok(0) };
            self.piece = frame.map_err(io::Error::other)?.into_data().unwrap_or_default();
            self.deadline.credit(self.piece.len());
        }
        let piece = self.piece.split_to(self.piece.len().min(out.len()));
        out[..piece.len()].copy_from_slice(&piece);
        Ok(piece.len())
    }
}

pub(super) struct BodyWriter {
    sender: Sender<Bytes>,
    deadline: Deadline,
}

impl BodyWriter {
    pub fn new() -> (Self, Body) {
        let (sender, body) = Channel::<Bytes>::new(1);
        (Self { sender, deadline: Deadline::start() }, Body::new(body))
    }
}

impl Write for BodyWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = Bytes::copy_from_slice(&bytes[..bytes.len().min(PIECE_BYTES)]);
        let len = piece.len();
        self.deadline.wait(self.sender.send_data(piece))?.map_err(io::Error::other)?;
        self.deadline.credit(len);
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(super) async fn discard(mut body: Body) {
    let _ = timeout(GRACE, async { while let Some(Ok(_)) = body.frame().await {} }).await;
}
