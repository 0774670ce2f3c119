//! A socket's user on macOS, from `lsof`. Without root it shows only this user's own sockets, so all
//! other users are refused.

use std::net::SocketAddr;
use std::process::Command;

use super::Ends;

pub const SOURCE: &str = if cfg!(target_os = "macos") { "/usr/sbin/lsof" } else { "/usr/bin/lsof" };

/// Each line of the output is a letter and a value: `u` has a process's user, and each `n` after it
/// the ends of one of its sockets.
pub fn peer_user(Ends { local, peer }: Ends) -> Option<u32> {
    let only = format!("-iTCP:{}", peer.port());
    let output = Command::new(SOURCE).args(["-nP", "-Fun", &only]).env_clear().output().ok()?;
    let plain = |end: SocketAddr| (end.ip().to_canonical(), end.port());
    let is = |text: &str, end| text.parse().map(plain) == Ok(plain(end));
    let mut user = None;
    for line in String::from_utf8_lossy(&output.stdout).lines() {
        match line.split_at_checked(1)? {
            ("p", _) => user = None,
            ("u", id) => user = id.parse().ok(),
            ("n", ends)
                if ends.split_once("->").is_some_and(|(a, b)| is(a, peer) && is(b, local)) =>
            {
                return user;
            }
            _ => {}
        }
    }
    None
}
