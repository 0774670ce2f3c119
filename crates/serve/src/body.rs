//! Reading and writing HTTP bodies piece by piece. A slow client holds memory that others need, so
//! each body has a deadline.

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use axum::body::Body;
use axum::http::HeaderMap;
use bytes::Bytes;
use cloister_protocol::inference::grpc::ByteSource;
use futures_util::stream::poll_fn;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout};

/// The size of the frames that a response is sent in.
pub(crate) const PIECE_BYTES: usize = 16 << 10;
/// A body may take this long, and longer while it keeps up [`MIN_BYTES_PER_SECOND`].
const GRACE: Duration = Duration::from_secs(10);
const MIN_BYTES_PER_SECOND: u32 = 32 << 10;

/// The body of a request.
pub(crate) struct BodyReader {
    body: Body,
    /// Bytes that have arrived and have not been taken.
    piece: Bytes,
    deadline: Deadline,
}

/// The body of a response. Writing waits while the client is behind, so little is buffered.
pub(crate) struct BodyWriter {
    sender: mpsc::Sender<Frame<Bytes>>,
    piece: Vec<u8>,
    deadline: Deadline,
}

/// How much longer the server will wait for the client. Time that the server spends on anything
/// else does not count.
#[derive(Clone, Copy)]
struct Deadline(Duration);

impl Deadline {
    fn start() -> Self {
        Self(GRACE)
    }

    async fn wait<T>(&mut self, work: impl Future<Output = T>) -> io::Result<T> {
        let (start, done) = (Instant::now(), timeout(self.0, work).await);
        self.0 = self.0.saturating_sub(start.elapsed());
        done.map_err(|_| io::Error::new(io::ErrorKind::TimedOut, "the body came too slowly"))
    }

    /// Extends the deadline for `bytes` that were transferred. It is capped, so that a fast start
    /// does not buy a long stall.
    fn credit(&mut self, bytes: usize) {
        let earned = Duration::from_secs(bytes as u64) / MIN_BYTES_PER_SECOND;
        self.0 = (self.0 + earned).min(GRACE);
    }
}

impl BodyReader {
    pub fn new(body: Body) -> Self {
        Self { body, piece: Bytes::new(), deadline: Deadline::start() }
    }

    /// Gives the next message of a stream a full deadline.
    pub fn restart_deadline(&mut self) {
        self.deadline = Deadline::start();
    }

    /// Waits, with no deadline, until a byte arrives or the body ends.
    pub async fn has_more(&mut self) -> io::Result<bool> {
        while self.piece.is_empty() {
            let Some(frame) = self.body.frame().await else { return Ok(false) };
            self.piece = frame.map_err(io::Error::other)?.into_data().unwrap_or_default();
        }
        Ok(true)
    }

    /// Returns at least the next `len` bytes without consuming them, or fewer at the body's end.
    pub async fn peek(&mut self, len: usize) -> io::Result<&[u8]> {
        let mut seen = Vec::new();
        while seen.len() < len {
            match self.take(usize::MAX).await? {
                piece if piece.is_empty() => break,
                piece if seen.is_empty() && piece.len() >= len => {
                    self.piece = piece;
                    return Ok(&self.piece);
                }
                piece => seen.extend_from_slice(&piece),
            }
        }
        self.piece = seen.into();
        Ok(&self.piece)
    }

    /// Consumes up to `max` bytes. It returns none only at the body's end.
    pub async fn take(&mut self, max: usize) -> io::Result<Bytes> {
        if self.piece.is_empty() {
            let mut deadline = self.deadline;
            let arrived = deadline.wait(self.has_more()).await;
            self.deadline = deadline;
            arrived??;
            self.deadline.credit(self.piece.len());
        }
        Ok(self.piece.split_to(max.min(self.piece.len())))
    }

    pub async fn fill(&mut self, mut out: &mut [u8]) -> io::Result<()> {
        while !out.is_empty() {
            let piece = self.take(out.len()).await?;
            if piece.is_empty() {
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the body ended"));
            }
            out.split_off_mut(..piece.len()).expect("it is no longer").copy_from_slice(&piece);
        }
        Ok(())
    }

    /// Drains the body of a refused request in the background. A client that is still sending would
    /// otherwise see a reset instead of the reason.
    pub fn discard(self) {
        self.discard_until(std::future::pending());
    }

    /// Like [`Self::discard`], but stops early when `cut` completes.
    pub fn discard_until(mut self, cut: impl Future<Output = ()> + Send + 'static) {
        if !self.deadline.0.is_zero() {
            tokio::spawn(timeout(GRACE, async move {
                tokio::select! {
                    () = async { while let Some(Ok(_)) = self.body.frame().await {} } => {}
                    () = cut => {}
                }
            }));
        }
    }
}

impl ByteSource for BodyReader {
    fn take(&mut self, max: usize) -> impl Future<Output = io::Result<Bytes>> + Send {
        BodyReader::take(self, max)
    }
}

impl BodyWriter {
    /// Also returns the body to put in the response.
    pub fn new() -> (Self, Body) {
        let (sender, mut receiver) = mpsc::channel(1);
        let frames = poll_fn(move |context| {
            receiver.poll_recv(context).map(|frame| frame.map(Ok::<_, Infallible>))
        });
        (
            Self { sender, piece: Vec::new(), deadline: Deadline::start() },
            Body::new(StreamBody::new(frames)),
        )
    }

    pub fn restart_deadline(&mut self) {
        self.deadline = Deadline::start();
    }

    /// Completes when the client has gone.
    pub fn closed(&self) -> impl Future<Output = ()> + use<> {
        let sender = self.sender.clone();
        async move { sender.closed().await }
    }

    pub async fn write(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let len = bytes.len().min(PIECE_BYTES - self.piece.len());
            // Doubling from an odd length would overshoot a whole piece.
            let room = (self.piece.len() + len).next_power_of_two();
            self.piece.reserve_exact(room - self.piece.len());
            self.piece.extend_from_slice(bytes.split_off(..len).expect("it is no longer"));
            if self.piece.len() == PIECE_BYTES {
                self.flush().await?;
            }
        }
        Ok(())
    }

    pub async fn flush(&mut self) -> io::Result<()> {
        let piece = Bytes::from(std::mem::take(&mut self.piece));
        if !piece.is_empty() {
            self.send(Frame::data(piece.clone())).await?;
            self.deadline.credit(piece.len());
        }
        Ok(())
    }

    pub async fn end_with(mut self, trailers: HeaderMap) -> io::Result<()> {
        self.flush().await?;
        self.send(Frame::trailers(trailers)).await
    }

    async fn send(&mut self, frame: Frame<Bytes>) -> io::Result<()> {
        self.deadline
            .wait(self.sender.send(frame))
            .await?
            .map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}
