//! The scanner must give the same result however the network splits the text.

use cloister_graph::{DType, Scalar};
use serde::Deserialize;

use super::JsonInput;
use super::elements::ExpectedData;
use super::scanner::Scanner;
use crate::inference::{MAX_NON_TENSOR_BYTES, Refusal};

/// Each input's name and elements, or the message of the refusal.
type Scanned = Result<Vec<(String, Vec<f64>)>, String>;

fn scan<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> Scanned {
    #[derive(Deserialize)]
    struct Request {
        inputs: Vec<JsonInput>,
    }
    let (mut scanner, message) = (Scanner::default(), |refusal: Refusal| refusal.message);
    for mut piece in pieces {
        while let Some(JsonInput { datatype, .. }) = scanner.feed(&mut piece).map_err(message)? {
            let dtype = datatype.map_or(DType::Float64, |stated| stated.0);
            scanner.begin(ExpectedData { dtype, capacity: 0, max_elements: 16 });
        }
    }
    let (Request { inputs }, mut data) = scanner.finish().map_err(message)?;
    let tensor = |input: &JsonInput| {
        let (name, dtype, shape) = input.described().map_err(message)?;
        let elements = data.take(input.data.unwrap()).map_err(message)?;
        let tensor = elements.into_tensor(dtype, shape.into())?;
        Ok((name.into(), tensor.view().values().map(Scalar::real).collect()))
    };
    inputs.iter().map(tensor).collect()
}

/// Scans `text` whole, in pieces of each size, and cut in two at each position.
#[track_caller]
fn scan_every_split(text: &str) -> Scanned {
    let (bytes, whole) = (text.as_bytes(), scan([text.as_bytes()]));
    for at in 1..bytes.len() {
        assert_eq!(scan([&bytes[..at], &[], &bytes[at..]]), whole, "cut at {at}: {text}");
        assert_eq!(scan(bytes.chunks(at)), whole, "in pieces of {at}: {text}");
    }
    whole
}

fn request(datatype: &str, shape: &str, data: &str) -> String {
    let input = format!(r#""name":"x","datatype":"{datatype}","shape":{shape},"data":{data}"#);
    format!(r#"{{"inputs":[{{{input}}}]}}"#)
}

#[test]
fn any_split_gives_the_same_tensor() {
    let cases = [
        (request("FP32", "[4]", "[1.5,-2e3, 0.25E+1 ,\n10]"), vec![1.5, -2000.0, 2.5, 10.0]),
        (request("INT8", "[2,2]", " [ [-128,127] , [0,3.0] ] "), vec![-128.0, 127.0, 0.0, 3.0]),
        (request("BOOL", "[2]", "[true,false]"), vec![1.0, 0.0]),
        (request("INT64", "[]", "12345"), vec![12345.0]),
        (request("FP32", "[0,3]", "[]"), vec![]),
    ];
    for (text, values) in cases {
        assert_eq!(scan_every_split(&text), Ok(vec![("x".into(), values)]));
    }
}

#[test]
fn only_the_data_of_inputs_is_taken_for_a_tensor() {
    let text = r#"{"id": "\"inputs\":[{\"data\":[ é\\", "other": [{"data": "text"}], "inputs": [
        {"d\u0061ta": [7, 8], "name": "data", "shape": [2], "datatype": "UINT8"},
        {"name": "]}", "more": {"data": null}, "datatype": "FP64", "shape": [1], "data": [0.1]}
    ]}"#;
    let expected = vec![("data".into(), vec![7.0, 8.0]), ("]}".into(), vec![0.1])];
    assert_eq!(scan_every_split(text), Ok(expected));
}

#[test]
fn any_split_gives_the_same_refusal() {
    let cases = [
        (request("INT8", "[2]", "[1,128]"), "element 1 is not a value"),
        (request("FP32", "[1]", "[1e999]"), "element 0 is not a value"),
        (request("FP32", "[2]", "[1,2,3]"), "its data has 3"),
        (request("FP32", "[3]", "[[1,2],[3]]"), "differ in length or depth"),
        (request("FP32", "[2,1]", "[[1,2]]"), "nested as [1, 2]"),
        (request("FP32", "[2]", "[1 2]"), "expected `,` or `]`"),
        (request("FP32", "[2]", "[1,]"), "expected a number"),
        (request("FP32", "[2]", "[1[2]]"), "expected a number"),
        (request("FP32", "[1]", r#"["1"]"#), "expected a number"),
        (request("BYTES", "[1]", "[1]"), "is not supported"),
        (r#"{"inputs":[{"data":[1,2"#.into(), "ends in the middle"),
        ("[1]".into(), "expected an object"),
    ];
    for (text, reason) in cases {
        let refusal = scan_every_split(&text).unwrap_err();
        assert!(refusal.contains(reason), "{text}: {refusal}");
    }
}

#[test]
fn text_that_is_not_tensor_data_is_limited_outside_and_inside_the_data() {
    let spaces = " ".repeat(MAX_NON_TENSOR_BYTES);
    let outside = request("FP32", &format!("[1{spaces}]"), "[1]");
    for text in [outside, request("FP32", "[1]", &format!("[{spaces}1]"))] {
        for size in [1, 1000, text.len()] {
            assert!(scan(text.as_bytes().chunks(size)).unwrap_err().contains("not tensor data"));
        }
    }
}
