//! Inference over REST.

use cloister_serve::Error;
use serde_json::{Value, json};

use crate::fixture::{Client, ROWS, RestResponse, Service};

async fn infer(client: &Client, indices: [usize; 2]) -> RestResponse {
    let input = json!({"name": "i", "datatype": "INT64", "shape": [2], "data": indices});
    client.rest("", json!({"id": "a", "inputs": [input]}).to_string().as_bytes()).await
}

#[track_caller]
fn assert_refused(response: &RestResponse, status: u16, reason: &str) {
    let body: Value = serde_json::from_slice(&response.body).unwrap();
    assert_eq!(response.status, status, "{body}");
    assert!(body["error"].as_str().unwrap().contains(reason), "{body}");
}

#[tokio::test]
async fn json_tensors_get_the_right_answer() {
    let service = Service::deploy().await;
    let response = infer(&service.serve().await.unwrap(), [3, 1000]).await;
    let y = json!({
        "name": "y", "datatype": "FP32", "shape": [2, 2], "data": [6.0, 7.0, 2000.0, 2001.0]
    });
    assert_eq!(response.status, 200);
    assert_eq!(
        serde_json::from_slice::<Value>(&response.body).unwrap(),
        json!({"model_name": "lookup", "model_version": "1", "id": "a", "outputs": [y]})
    );
}

#[tokio::test]
async fn binary_tensors_get_the_right_answer() {
    let service = Service::deploy().await;
    let input = json!({
        "name": "i", "datatype": "INT64", "shape": [2], "parameters": {"binary_data_size": 16}
    });
    let json = json!({"inputs": [input], "parameters": {"binary_data_output": true}}).to_string();
    let header = format!("inference-header-content-length: {}\r\n", json.len());
    let body = [json.as_bytes(), bytemuck::cast_slice(&[5_i64, 0])].concat();
    let response = service.serve().await.unwrap().rest(&header, &body).await;

    let (json, tensor) = response.body.split_at(response.body.len() - 16);
    assert_eq!(tensor, bytemuck::cast_slice::<f32, u8>(&[10.0, 11.0, 0.0, 1.0]));
    assert!(response.head.contains(&format!("inference-header-content-length: {}\r", json.len())));
    let json: Value = serde_json::from_slice(json).unwrap();
    assert_eq!(json["outputs"][0]["parameters"], json!({"binary_data_size": 16}));
}

#[tokio::test]
async fn a_missing_or_unknown_credential_gets_401() {
    let service = Service::deploy().await;
    let mut client = service.serve().await.unwrap();
    client.token = None;
    let response = infer(&client, [0, 0]).await;
    assert_refused(&response, 401, "the service is private");
    assert!(response.head.contains("www-authenticate: Bearer"));
    client.token = Some("unknown".into());
    assert_refused(&infer(&client, [0, 0]).await, 401, "a new invitation may take a moment");
}

#[tokio::test]
async fn a_malformed_body_gets_400_and_the_server_carries_on() {
    let service = Service::deploy().await;
    let client = service.serve().await.unwrap();
    let with = |rest: &str| format!(r#"{{"inputs": [{{"name": "i", "datatype": "INT64", {rest}"#);
    let cases = [
        ("[]".into(), "expected an object"),
        (with(r#""shape": [2], "data": [1,"#), "ends in the middle"),
        (with(r#""shape": [3], "data": [1, 2, 3]}]}"#), "wrong shape"),
        (with(r#""shape": [2], "data": [1]}]}"#), "its data has 1"),
        (with(r#""shape": [2], "data": [1, 0.5]}]}"#), "element 1 is not a value"),
    ];
    for (body, reason) in cases {
        assert_refused(&client.rest("", body.as_bytes()).await, 400, reason);
    }
    assert_eq!(infer(&client, [0, 0]).await.status, 200);
}

#[tokio::test]
async fn the_size_of_a_response_shows_neither_its_values_nor_that_they_were_refused() {
    let service = Service::deploy().await;
    let client = service.serve().await.unwrap();
    let mut sizes = Vec::new();
    for (indices, status) in [([0, 0], 200), ([ROWS - 1, 999], 200), ([0, ROWS], 400)] {
        let response = infer(&client, indices).await;
        assert_eq!(response.status, status);
        sizes.push((response.head.len(), response.body.len()));
    }
    assert_eq!(sizes, [sizes[0]; 3]);
}

#[tokio::test]
async fn a_damaged_file_fails_requests_and_keeps_a_new_server_from_starting() {
    let service = Service::deploy().await;
    let client = service.serve().await.unwrap();
    assert_eq!(infer(&client, [0, 0]).await.status, 200);
    service.damage_file();
    let response = infer(&client, [0, 0]).await;
    assert_refused(&response, 500, "lookup.sealed");
    assert!(response.head.contains("cloister-error: integrity"));
    assert!(matches!(service.serve().await, Err(Error::Vault(error)) if error.is_integrity()));
}
