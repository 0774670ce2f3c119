//! Calls over gRPC. The messages are spelled out byte by byte, apart from the server's encoder, so
//! these tests pin the wire format and its padding.

use axum::http::HeaderMap;
use cloister_protocol::inference::padding::huffman_len;

use crate::fixture::{GrpcResponse, ROWS, Service};

/// A length-delimited field of under 128 bytes.
fn field(number: u8, value: &[u8]) -> Vec<u8> {
    assert!(number < 16 && value.len() < 128);
    [&[number << 3 | 2, value.len() as u8], value].concat()
}

fn framed(message: &[u8]) -> Vec<u8> {
    [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat()
}

/// Frames `fields`, and fills the message up to `len` bytes with field 2047.
fn padded(fields: &[u8], len: usize) -> Vec<u8> {
    let zeros = len - fields.len() - 7;
    let header = [0xfa, 0x7f, zeros as u8 | 0x80, (zeros >> 7) as u8 | 0x80, 0x80, 0x80, 0];
    framed(&[fields, &header, &vec![0; zeros]].concat())
}

fn tensor(name: &str, datatype: &str, shape: &[u8]) -> Vec<u8> {
    [field(1, name.as_bytes()), field(2, datatype.as_bytes()), field(3, shape)].concat()
}

/// A `ModelInferRequest` with the ID "a" and raw contents.
fn request(model: &str, indices: [i64; 2]) -> Vec<u8> {
    let (input, raw) = (tensor("i", "INT64", &[2]), bytemuck::cast_slice(&indices));
    framed(&[field(1, model.as_bytes()), field(3, b"a"), field(5, &input), field(7, raw)].concat())
}

/// The fields of the `ModelInferResponse` to such a request.
fn response(values: [f32; 4]) -> Vec<u8> {
    let (output, raw) = (tensor("y", "FP32", &[2, 2]), bytemuck::cast_slice(&values));
    [field(1, b"lookup"), field(2, b"1"), field(3, b"a"), field(5, &output), field(6, raw)].concat()
}

/// The least that a response takes: 256 bytes, its ID, and the padding field's key and length.
const RESPONSE_BYTES: usize = 256 + 1 + 7;

#[track_caller]
fn assert_status(response: &GrpcResponse, code: &str) {
    assert_eq!(response.trailers["grpc-status"], code, "{}", reason(response));
}

fn reason(response: &GrpcResponse) -> &str {
    response.trailers["grpc-message"].to_str().unwrap()
}

#[tokio::test]
async fn raw_and_typed_contents_get_the_same_right_answer() {
    let service = Service::deploy().await;
    let client = service.serve().await.unwrap();
    let input = [tensor("i", "INT64", &[2]), field(5, &field(3, &[3, 100]))].concat();
    let typed = framed(&[field(1, b"lookup"), field(3, b"a"), field(5, &input)].concat());
    for request in [request("lookup", [3, 100]), typed] {
        let answer = client.grpc("ModelInfer", request).await;
        assert_status(&answer, "0");
        assert_eq!(answer.body, padded(&response([6.0, 7.0, 200.0, 201.0]), RESPONSE_BYTES));
    }
}

#[tokio::test]
async fn metadata_and_configuration_describe_the_model() {
    let service = Service::deploy().await;
    let (client, name) = (service.serve().await.unwrap(), field(1, b"lookup"));
    let (input, output) = (tensor("i", "INT64", &[2]), tensor("y", "FP32", &[2, 2]));
    let metadata =
        [name.clone(), field(2, b"1"), field(3, b"cloister"), field(4, &input), field(5, &output)];
    assert_eq!(client.grpc("ModelMetadata", framed(&name)).await.body, framed(&metadata.concat()));

    // Triton's TYPE_INT64 is 9, and its TYPE_FP32 is 11.
    let input = [field(1, b"i"), vec![2 << 3, 9], field(4, &[2])].concat();
    let output = [field(1, b"y"), vec![2 << 3, 11], field(3, &[2, 2])].concat();
    let config =
        [name.clone(), field(2, b"cloister"), field(5, &input), field(6, &output)].concat();
    assert_eq!(client.grpc("ModelConfig", framed(&name)).await.body, framed(&field(1, &config)));
}

#[tokio::test]
async fn each_refusal_has_its_status() {
    let service = Service::deploy().await;
    let (mut client, good) = (service.serve().await.unwrap(), request("lookup", [0, 0]));
    let cases = [
        ("ModelInfer", framed(&[0xff; 12]), "3"),
        ("ModelInfer", good[..good.len() - 1].to_vec(), "3"),
        ("ModelInfer", request("other", [0, 0]), "5"),
        ("ModelInfer", [&[1], &good[1..]].concat(), "12"),
        ("ModelStatistics", framed(&[]), "12"),
    ];
    for (method, body, code) in cases {
        assert_status(&client.grpc(method, body).await, code);
    }
    client.token = None;
    for method in ["ModelInfer", "ModelStreamInfer"] {
        assert_status(&client.grpc(method, good.clone()).await, "16");
    }
}

#[tokio::test]
async fn refused_values_take_as_many_bytes_as_an_answer() {
    let service = Service::deploy().await;
    let client = service.serve().await.unwrap();
    let answer = client.grpc("ModelInfer", request("lookup", [0, 0])).await;
    let refusal = client.grpc("ModelInfer", request("lookup", [0, ROWS as i64])).await;
    assert_status(&answer, "0");
    assert_status(&refusal, "3");
    assert_eq!(refusal.body, padded(&[], RESPONSE_BYTES));

    let hpack_len = |headers: &HeaderMap| -> usize {
        headers.iter().map(|(name, value)| name.as_str().len() + huffman_len(value.as_ref())).sum()
    };
    let sizes = |response: &GrpcResponse| {
        [hpack_len(&response.headers), response.body.len(), hpack_len(&response.trailers)]
    };
    assert_eq!(sizes(&answer), sizes(&refusal));
}

#[tokio::test]
async fn a_stream_answers_in_order_and_goes_on_after_refusals() {
    let service = Service::deploy().await;
    let requests =
        [request("lookup", [0, ROWS as i64]), request("other", [0, 0]), request("lookup", [1, 2])];
    let stream = service.serve().await.unwrap().grpc("ModelStreamInfer", requests.concat()).await;
    assert_status(&stream, "0");

    let (bad_values, rest) = stream.body.split_at(5 + RESPONSE_BYTES);
    let (bad_model, answer) = rest.split_at(5 + 256);
    let failure = |reason: &[u8]| [field(1, reason), field(2, &field(3, b"a"))].concat();
    let reason = &bad_values[7..][..bad_values[6].into()];
    assert!(String::from_utf8_lossy(reason).contains("index"), "{reason:?}");
    assert_eq!(bad_values, padded(&failure(reason), RESPONSE_BYTES));
    let reason = br#"there is no such model; the service has "lookup" (version 1)"#;
    assert_eq!(bad_model, padded(&failure(reason), 256));
    assert_eq!(answer, padded(&field(2, &response([2.0, 3.0, 4.0, 5.0])), RESPONSE_BYTES));
}
