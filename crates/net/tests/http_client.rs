//! `HttpClient`'s reuse of connections, its retry and its limits, against a scripted server.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use cloister_net::{HttpClient, Network};
use hyper::Request;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;

/// What the server does after it has read a request.
#[derive(Clone, Copy)]
enum Reply {
    Answer(usize),
    Close,
    Hang,
}

struct Server {
    url: String,
    /// For each request so far, the number of the connection that it came on.
    connections: Arc<Mutex<Vec<usize>>>,
}

impl Server {
    async fn start(script: &'static [Reply]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/", listener.local_addr().unwrap());
        let connections = Arc::new(Mutex::new(Vec::new()));
        let server = Self { url, connections: connections.clone() };
        tokio::spawn(async move {
            for number in 0.. {
                let mut lines = BufReader::new(listener.accept().await.unwrap().0).lines();
                let connections = connections.clone();
                tokio::spawn(async move {
                    while let Ok(Some(line)) = lines.next_line().await {
                        if !line.is_empty() {
                            continue;
                        }
                        let reply = script[connections.lock().unwrap().len()];
                        connections.lock().unwrap().push(number);
                        let len = match reply {
                            Reply::Answer(len) => len,
                            Reply::Close => return,
                            Reply::Hang => continue,
                        };
                        let head = format!("HTTP/1.1 200 OK\r\ncontent-length: {len}\r\n\r\n");
                        let answer = head + &"x".repeat(len);
                        let _ = lines.get_mut().write_all(answer.as_bytes()).await;
                    }
                });
            }
        });
        server
    }

    /// The length of the answer, or the error's message.
    async fn get(&self, client: &HttpClient) -> Result<usize, String> {
        let answer = client.send(Request::get(&self.url).body(Bytes::new()).unwrap()).await;
        // The pool takes a connection back in a task of its own.
        tokio::time::sleep(Duration::from_millis(10)).await;
        answer.map(|answer| answer.body().len()).map_err(|error| error.to_string())
    }

    fn connections(&self) -> Vec<usize> {
        self.connections.lock().unwrap().clone()
    }
}

fn client() -> HttpClient {
    HttpClient::new(Network::Direct, None).unwrap()
}

#[tokio::test]
async fn a_request_that_fails_on_a_reused_connection_is_sent_again() {
    let server = Server::start(&[Reply::Answer(1), Reply::Close, Reply::Answer(2)]).await;
    let client = client();
    assert_eq!(server.get(&client).await, Ok(1));
    assert_eq!(server.get(&client).await, Ok(2));
    assert_eq!(server.connections(), [0, 0, 1]);
}

#[tokio::test]
async fn a_request_that_fails_on_a_new_connection_is_not_sent_again() {
    let server = Server::start(&[Reply::Close, Reply::Answer(1)]).await;
    assert!(server.get(&client()).await.unwrap_err().contains("connection closed"));
    assert_eq!(server.connections(), [0]);
}

#[tokio::test]
async fn no_connection_is_kept_past_the_idle_limit() {
    let (server, mut client) = (Server::start(&[Reply::Answer(1); 2]).await, client());
    client.most_idle = 0;
    assert_eq!([server.get(&client).await, server.get(&client).await], [Ok(1), Ok(1)]);
    assert_eq!(server.connections(), [0, 1]);
}

#[tokio::test]
async fn an_answer_may_be_neither_too_long_nor_too_late() {
    let server = Server::start(&[Reply::Answer((32 << 20) + 1), Reply::Hang]).await;
    let mut client = client();
    client.time_limit = Duration::from_secs(60);
    assert!(server.get(&client).await.unwrap_err().contains("length limit"));
    client.time_limit = Duration::from_millis(100);
    assert!(server.get(&client).await.unwrap_err().contains("no answer within"));
}
