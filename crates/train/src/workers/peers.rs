//! Where a run's workers are. The host chooses all of this, and none of it changes the result.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use cloister_net::Endpoint;

use crate::Error;

/// Kubernetes sets this in each pod of an Indexed Job.
const RANK_VARIABLE: &str = "JOB_COMPLETION_INDEX";
const PLACEHOLDER: &str = "{rank}";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(24 * 60 * 60);

/// One worker's view of the others.
pub struct Peers {
    rank: usize,
    addresses: Vec<String>,
    listen: Option<String>,
    pub(super) timeout: Duration,
}

impl Peers {
    /// `addresses` are those of all workers by rank, or one with `{rank}` in it. Without any, the
    /// run has one worker. The default `rank` is the pod's index in an Indexed Job.
    pub fn new(
        addresses: Vec<String>,
        rank: Option<usize>,
        listen: Option<String>,
        timeout: Option<Duration>,
    ) -> Result<Option<Self>, Error> {
        if addresses.is_empty() {
            return match rank.is_some() || listen.is_some() || timeout.is_some() {
                true => Err(refuse("a worker needs the addresses of its peers; set `peers`")),
                false => Ok(None),
            };
        }
        let rank = rank.or_else(|| std::env::var(RANK_VARIABLE).ok()?.parse().ok());
        let rank = rank.ok_or_else(|| {
            refuse(format!("a worker needs its rank, from 0; set `rank` or {RANK_VARIABLE}"))
        })?;
        let timeout = timeout.unwrap_or(DEFAULT_TIMEOUT);
        if timeout.is_zero() || timeout > LONGEST_TIMEOUT {
            return Err(refuse("the peers' timeout must be more than 0, and at most a day"));
        }
        let peers = Self { rank, addresses, listen, timeout };
        (0..peers.addresses.len()).try_for_each(|rank| peers.endpoint(rank).map(drop))?;
        Ok(Some(peers))
    }

    /// This worker's rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// This worker's part of the run's `state` folder, so that workers can share one. The first has
    /// the folder itself, as a run's only worker does.
    pub fn folder(&self, state: &Path) -> PathBuf {
        match self.rank {
            0 => state.into(),
            rank => state.join(format!("worker-{rank}")),
        }
    }

    /// Checks the host's settings against the `count` of workers that the owner has ordered.
    pub(crate) fn check(peers: Option<&Self>, count: usize) -> Result<(), Error> {
        let ordered = format!("the run was deployed with --workers {count}");
        match peers {
            None if count > 1 => Err(refuse(format!(
                "{ordered}; give each worker its `rank`, and the addresses of all as `peers`"
            ))),
            Some(peers) if !peers.is_pattern() && peers.addresses.len() != count => {
                Err(refuse(format!("{ordered}, but `peers` lists {}", peers.addresses.len())))
            }
            Some(Self { rank, .. }) if *rank >= count => {
                Err(refuse(format!("{ordered}, so it has no rank {rank}; ranks start at 0")))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn endpoint(&self, rank: usize) -> Result<Endpoint, Error> {
        let address = match self.is_pattern() {
            true => self.addresses[0].replace(PLACEHOLDER, &rank.to_string()),
            false => self.addresses[rank].clone(),
        };
        address.parse().map_err(|_| refuse(format!("the peer {address:?} is not like host:port")))
    }

    /// By default this worker's own port: on every interface, unless its address is on loopback.
    pub(super) fn listen(&self) -> Result<String, Error> {
        if let Some(listen) = &self.listen {
            return Ok(listen.clone());
        }
        let own = self.endpoint(self.rank)?.authority();
        let (host, port) = own.rsplit_once(':').expect("an authority has a port");
        Ok(match host.trim_matches(['[', ']']).parse() {
            Ok(ip) if IpAddr::is_loopback(&ip) => own,
            Ok(IpAddr::V6(_)) => format!("[::]:{port}"),
            _ if host == "localhost" => own,
            _ => format!(":{port}"),
        })
    }

    fn is_pattern(&self) -> bool {
        matches!(&self.addresses[..], [only] if only.contains(PLACEHOLDER))
    }
}

fn refuse(problem: impl Into<String>) -> Error {
    Error::Peers(problem.into())
}

#[cfg(test)]
mod tests {
    use super::Peers;

    #[test]
    fn a_worker_listens_on_every_interface_unless_its_address_is_on_loopback() {
        for (address, listen) in [
            ("run-{rank}.run:7600", ":7600"),
            ("10.0.0.{rank}:7600", ":7600"),
            ("[fd00::{rank}]:7600", "[::]:7600"),
            ("127.0.0.1:760{rank}", "127.0.0.1:7602"),
            ("localhost:760{rank}", "localhost:7602"),
        ] {
            let peers = Peers::new(vec![address.into()], Some(2), None, None).unwrap().unwrap();
            assert_eq!(peers.listen().unwrap(), listen);
        }
    }
}
