//! TCP connections: direct, or through the host's relay for an enclave that has no network.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream, lookup_host};
use tokio::time::sleep;

use crate::Error;
use crate::relay::{Parent, Request};
use crate::users::{self, Ends};

/// Connections that may wait to be accepted. Past tokio's 128, a burst is delayed by seconds or reset.
const BACKLOG: i32 = 4096;
/// The pause after a failure to accept, such as when no file descriptor is free.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// How this process reaches the network.
#[derive(Clone, Debug, Default)]
pub enum Network {
    /// It opens sockets itself.
    #[default]
    Direct,
    /// It asks the relay on the host to connect and to listen for it.
    Relayed(Parent),
}

/// Anything that can be read and written asynchronously.
pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

/// A connection of any kind: TCP, relayed or TLS.
pub type Stream = Box<dyn Duplex>;

/// A bound address that accepts connections.
pub struct Listener {
    source: Source,
    /// The bound address. If port 0 was asked for, it has the port that was picked.
    pub address: String,
    /// The one user of this machine who may connect, if there is such a limit.
    user: Option<u32>,
}

enum Source {
    Socket(TcpListener),
    /// The relay, and the address as the settings write it.
    Relay(Parent, String),
}

impl Network {
    /// Opens a TCP connection, without TLS.
    pub async fn connect(&self, host: &str, port: u16) -> io::Result<Stream> {
        match self {
            Self::Direct => low_latency(connect(host, port).await?),
            Self::Relayed(parent) => {
                Ok(parent.ask::<()>(&Request::Connect { host: host.into(), port }).await?.1)
            }
        }
    }

    /// Binds `address`. The form `:PORT` means that port on every interface.
    pub async fn listen(&self, address: &str) -> io::Result<Listener> {
        match self {
            Self::Direct => {
                let every = if address.starts_with(':') { "0.0.0.0" } else { "" };
                let socket = TcpListener::bind(format!("{every}{address}")).await?;
                rustix::net::listen(&socket, BACKLOG)?;
                Ok(Listener {
                    address: socket.local_addr()?.to_string(),
                    source: Source::Socket(socket),
                    user: None,
                })
            }
            Self::Relayed(parent) => {
                let (bound, _) = parent.ask(&Request::Listen(address.into())).await?;
                Ok(Listener {
                    source: Source::Relay(parent.clone(), address.into()),
                    address: bound,
                    user: None,
                })
            }
        }
    }
}

/// Calls [`Network::listen`], and turns a failure into a message for the user.
pub async fn listen(network: &Network, address: &str) -> Result<Listener, Error> {
    network.listen(address).await.map_err(|error| match error.kind() {
        std::io::ErrorKind::InvalidInput => {
            Error::Invalid(format!("{address:?} is not an address like 127.0.0.1:8443"))
        }
        _ => Error::Network(format!("cannot listen on {address}: {error}")),
    })
}

impl Listener {
    /// From now on, closes each connection that does not come from this user of this machine.
    pub fn only_own_user(self) -> io::Result<Self> {
        Ok(Self { user: Some(users::own()?), ..self })
    }

    /// Waits for the next admitted connection, and retries after any failure. Also returns its
    /// addresses, unless it is relayed.
    pub async fn next(&self) -> (Stream, Option<Ends>) {
        let mut is_failing = false;
        loop {
            match self.take().await {
                Ok((stream, ends)) => {
                    if self.admits(ends).await {
                        return (stream, ends);
                    }
                }
                Err(error) => {
                    if !std::mem::replace(&mut is_failing, true) {
                        tracing::warn!("cannot accept a connection: {error}");
                    }
                    sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }

    /// The next connection, from any user.
    pub async fn accept(&self) -> io::Result<Stream> {
        Ok(self.take().await?.0)
    }

    async fn take(&self) -> io::Result<(Stream, Option<Ends>)> {
        match &self.source {
            Source::Socket(listener) => {
                let (socket, peer) = listener.accept().await?;
                let ends = Ends { local: socket.local_addr()?, peer };
                Ok((low_latency(socket)?, Some(ends)))
            }
            Source::Relay(parent, address) => {
                Ok((parent.ask::<()>(&Request::Accept(address.clone())).await?.1, None))
            }
        }
    }

    async fn admits(&self, ends: Option<Ends>) -> bool {
        match (self.user, ends) {
            (Some(user), Some(ends)) => ends.peer_user().await == Some(user),
            (user, _) => user.is_none(),
        }
    }
}

/// Starts further attempts while the first is pending, and takes the result of whichever ends
/// first. A balancer may send a connection to a machine that is gone, where TCP would keep trying
/// for minutes.
async fn connect(host: &str, port: u16) -> io::Result<TcpStream> {
    let addresses = Vec::from_iter(lookup_host((host, port)).await?);
    let attempt = async |milliseconds| {
        if milliseconds > 0 {
            sleep(Duration::from_millis(milliseconds)).await;
        }
        TcpStream::connect(&addresses[..]).await
    };
    tokio::select! {
        biased;
        ended = attempt(0) => ended,
        ended = attempt(300) => ended,
        ended = attempt(900) => ended,
        ended = attempt(2000) => ended,
        ended = attempt(4000) => ended,
    }
}

fn low_latency(socket: TcpStream) -> io::Result<Stream> {
    // It fails only on a connection that is gone, which its first use will show.
    let _ = socket.set_nodelay(true);
    Ok(Box::new(QuickAckStream { socket, owes_ack: false }))
}

/// A socket that acknowledges what it has read before it waits for more. A client that uses Nagle's
/// algorithm holds back the end of a request until that acknowledgement, which Linux would delay by
/// 40 ms.
struct QuickAckStream {
    socket: TcpStream,
    owes_ack: bool,
}

impl AsyncRead for QuickAckStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let read = Pin::new(&mut self.socket).poll_read(context, buffer);
        if std::mem::replace(&mut self.owes_ack, read.is_ready()) && read.is_pending() {
            #[cfg(target_os = "linux")]
            let _ = self.socket.set_quickack(true);
        }
        read
    }
}

impl AsyncWrite for QuickAckStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        parts: &[io::IoSlice],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write_vectored(context, parts)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
