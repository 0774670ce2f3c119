//! Which user of this machine is at the other end of a connection over loopback.

#[cfg(any(test, not(target_os = "linux")))]
mod lsof;
#[cfg(target_os = "linux")]
mod procfs;

use std::io;
use std::net::SocketAddr;

#[cfg(not(target_os = "linux"))]
use self::lsof as system;
#[cfg(target_os = "linux")]
use self::procfs as system;

/// The addresses of an accepted connection.
#[derive(Clone, Copy, Debug)]
pub struct Ends {
    /// The address of this process's socket.
    pub local: SocketAddr,
    /// The address of the client's socket.
    pub peer: SocketAddr,
}

/// The ID of the user that this process runs as. It fails where other users cannot be told apart.
pub fn own() -> io::Result<u32> {
    let failed = |error| io::Error::other(format!("{}: {error}", system::SOURCE));
    std::fs::File::open(system::SOURCE).map_err(failed)?;
    Ok(rustix::process::geteuid().as_raw())
}

impl Ends {
    /// The ID of the user who made the peer's socket, if that is on this machine and still open.
    pub async fn peer_user(self) -> Option<u32> {
        tokio::task::spawn_blocking(move || system::peer_user(self)).await.ok().flatten()
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    fn check(peer_user: fn(Ends) -> Option<u32>) {
        for host in ["127.0.0.1", "::ffff:127.0.0.1"] {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let local = listener.local_addr().unwrap();
            let client = match TcpStream::connect((host, local.port())) {
                // The machine has no IPv6.
                Err(_) if host.contains(':') => continue,
                client => client.unwrap(),
            };
            let (_server, peer) = listener.accept().unwrap();
            assert_eq!(peer_user(Ends { local, peer }), Some(own().unwrap()));
            drop(client);
            assert_eq!(peer_user(Ends { local, peer }), None);
        }
    }

    #[test]
    fn a_peer_has_a_user_only_while_its_socket_is_open() {
        check(system::peer_user);
    }

    #[test]
    #[ignore = "it needs lsof; `make test-mac` runs it"]
    fn the_way_of_macos_works_here_too() {
        check(lsof::peer_user);
    }
}
