//! A socket's user, from Linux's tables of sockets.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};

use super::Ends;

pub const SOURCE: &str = "/proc/net/tcp";
/// Both are needed, since an IPv6 socket can connect to an IPv4 address.
const TABLES: [&str; 2] = [SOURCE, "/proc/net/tcp6"];
/// A table is read in pieces, and can skip a row if it changes between two of them.
const PASSES: usize = 3;

pub fn peer_user(ends: Ends) -> Option<u32> {
    let tables = TABLES.iter().cycle().take(PASSES * TABLES.len());
    let tables = tables.filter_map(|table| File::open(table).ok());
    let mut rows = tables.flat_map(|table| BufReader::new(table).lines().map_while(Result::ok));
    rows.find_map(|row| user_in(&row, ends))
}

fn user_in(row: &str, Ends { local, peer }: Ends) -> Option<u32> {
    let fields = Vec::from_iter(row.split_ascii_whitespace().take(10));
    let [_, from, to, _, _, _, _, user, _, inode] = fields[..] else { return None };
    let is = |text, end: SocketAddr| address(text) == Some((end.ip().to_canonical(), end.port()));
    // A socket that its process has closed has no inode, and is listed as root's.
    (is(from, peer) && is(to, local) && inode != "0").then(|| user.parse().ok())?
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
