//! HAProxy's agent check: HAProxy sends a replica's name, and gets a percentage of its weight.
//! Unlike the answers `ready` and `drain`, a weight does not override a state that an operator has
//! set.

use std::convert::Infallible;
use std::time::Duration;

use cloister_net::Listener;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use super::report::Reports;

const MAX_CONNECTIONS: usize = 4096;
const TIME_LIMIT: Duration = Duration::from_secs(2);

pub(super) async fn serve(listener: Listener, reports: Reports) -> Infallible {
    cloister_net::accept(listener, MAX_CONNECTIONS, |mut socket| {
        let reports = reports.clone();
        async move {
            let (mut line, mut name) = (BufReader::new((&mut socket).take(256)), String::new());
            let _ = tokio::time::timeout(TIME_LIMIT, line.read_line(&mut name)).await;
            let answer = match reports.borrow().replicas.get(name.trim()) {
                Some(replica) if replica.is_out => "0%\n",
                Some(_) => "100%\n",
                None => "100% #the controller has no replica of the name in agent-send\n",
            };
            let _ = socket.write_all(answer.as_bytes()).await;
        }
    })
    .await
}
