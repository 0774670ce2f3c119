//! Which user of this machine is at the other end of a connection over loopback.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};

/// The kernel's tables of sockets. Both are needed, since an IPv6 socket can connect to an IPv4
/// address.
const TABLES: [&str; 2] = ["/proc/net/tcp", "/proc/net/tcp6"];
/// A table is read in pieces, and can skip a row if it changes between two of them.
const PASSES: usize = 3;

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
    File::open(TABLES[0]).map_err(|error| io::Error::other(format!("{}: {error}", TABLES[0])))?;
    Ok(rustix::process::geteuid().as_raw())
}

impl Ends {
    /// The ID of the user who made the peer's socket, if that is on this machine and still open.
    pub async fn peer_user(self) -> Option<u32> {
        let search = move || {
            let tables = TABLES.iter().cycle().take(PASSES * TABLES.len());
            let tables = tables.filter_map(|table| File::open(table).ok());
            let mut rows =
                tables.flat_map(|table| BufReader::new(table).lines().map_while(Result::ok));
            rows.find_map(|row| self.user_in(&row))
        };
        tokio::task::spawn_blocking(search).await.ok().flatten()
    }

    fn user_in(&self, row: &str) -> Option<u32> {
        let fields = Vec::from_iter(row.split_ascii_whitespace().take(10));
        let [_, from, to, _, _, _, _, user, _, inode] = fields[..] else { return None };
        let is =
            |text, end: SocketAddr| address(text) == Some((end.ip().to_canonical(), end.port()));
        // A socket that its process has closed has no inode, and is listed as root's.
        (is(from, self.peer) && is(to, self.local) && inode != "0").then(|| user.parse().ok())?
    }
}

/// A table has an address as words of 32 bits in the machine's byte order, in hexadecimal.
fn address(text: &str) -> Option<(IpAddr, u16)> {
    let (words, port) = text.split_once(':')?;
    let mut bytes = Vec::new();
    for start in (0..words.len()).step_by(8) {
        bytes.extend(u32::from_str_radix(words.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    }
    let short = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
    let ip = short.or_else(|_| <[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from)).ok()?;
    Some((ip.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_peer_has_a_user_only_while_its_socket_is_open() {
        for host in ["127.0.0.1", "::ffff:127.0.0.1"] {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let local = listener.local_addr().unwrap();
            let client = match TcpStream::connect((host, local.port())) {
                // The machine has no IPv6.
                Err(_) if host.contains(':') => continue,
                client => client.unwrap(),
            };
            let (_server, peer) = listener.accept().unwrap();
            let user = || {
                tokio::runtime::Runtime::new().unwrap().block_on(Ends { local, peer }.peer_user())
            };
            assert_eq!(user(), Some(own().unwrap()));
            drop(client);
            assert_eq!(user(), None);
        }
    }
}
