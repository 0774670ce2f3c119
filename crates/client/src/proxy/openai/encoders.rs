//! `POST /v1/embeddings`, and `POST /v1/rerank` in the form that Cohere, Jina and vLLM share.

use axum::Json;
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Serialize;
use serde_json::{Value, json};

use super::Call;
use super::error::{ApiError, Result};
use super::fields::Fields;
use super::reply::{add_receipts, new_id};
use crate::receipts::Transcript;

/// The most texts in one request, as in OpenAI's API.
const MAX_TEXTS: usize = 2048;

#[derive(Serialize)]
struct EmbeddingList {
    object: &'static str,
    data: Vec<Embedding>,
    model: String,
    usage: Value,
    #[serde(flatten)]
    transcript: Option<Transcript>,
}

#[derive(Serialize)]
struct Embedding {
    object: &'static str,
    index: usize,
    embedding: Vector,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Vector {
    Floats(Vec<f32>),
    Base64(String),
}

pub(super) async fn embed(call: &Call<'_>, body: &[u8]) -> Result<Response> {
    let (mut fields, model) = call.open(body).await?;
    if fields.peek("input")[0].is_number() || fields.peek("input")[0].is_array() {
        // Libraries that send numbers take them from OpenAI's tokenizer, whatever the model.
        let problem = "has token numbers, which may be another tokenizer's; send text (in \
                       LangChain, set check_embedding_ctx_length=False)";
        return Err(ApiError::unsupported("input", problem));
    }
    let texts = fields.strings("input")?;
    check_count("input", &texts)?;
    if texts.iter().any(String::is_empty) {
        return Err(fields.invalid("input", "has an empty string"));
    }
    let is_base64 = match fields.optional::<String>("encoding_format")?.as_deref() {
        None | Some("float") => false,
        Some("base64") => true,
        Some(other) => return Err(fields.not_one_of("encoding_format", other, "float or base64")),
    };
    let dimensions = fields.count("dimensions", 1..=usize::MAX)?;
    fields.ignore(&["user"]);
    fields.finish()?;

    let embeddings = call.service.embed(&model, &texts).await?;
    let width = embeddings.vectors.first().map_or(0, Vec::len);
    if dimensions.is_some_and(|dimensions| dimensions != width) {
        // Only a model that was trained for it keeps its meaning in the first numbers.
        let problem =
            format!("cannot shorten this model's embeddings; give {width} or leave it out");
        return Err(ApiError::unsupported("dimensions", problem));
    }
    let encode = move |(index, vector): (usize, Vec<f32>)| {
        let embedding = match is_base64 {
            true => {
                let bytes = vector.iter().flat_map(|value| value.to_le_bytes());
                Vector::Base64(STANDARD.encode(Vec::from_iter(bytes)))
            }
            false => Vector::Floats(vector),
        };
        Embedding { object: "embedding", index, embedding }
    };
    let transcript = call.service.record.transcript();
    let write = move || {
        let data = embeddings.vectors.into_iter().enumerate().map(encode).collect();
        let (model, usage) = (model.name.clone(), usage(embeddings.tokens));
        Ok(Json(EmbeddingList { object: "list", data, model, usage, transcript }).into_response())
    };
    call.api.compute(write).await
}

pub(super) async fn rerank(call: &Call<'_>, body: &[u8]) -> Result<Response> {
    let (mut fields, model) = call.open(body).await?;
    let query: String = fields.required("query")?;
    let documents = fields.required::<Vec<Value>>("documents")?.into_iter().enumerate();
    let documents = documents.map(document).collect::<Result<Vec<_>>>()?;
    check_count("documents", &documents)?;
    let top_n = fields.count("top_n", 0..=usize::MAX)?.filter(|&count| count > 0);
    let returns_documents = fields.optional("return_documents")?.unwrap_or(true);
    fields.ignore(&["user"]);
    fields.finish()?;

    let relevance = call.service.rerank(&model, &query, &documents).await?;
    let mut ranked = Vec::from_iter(relevance.scores.into_iter().enumerate());
    ranked.sort_by(|(_, a), (_, b)| b.total_cmp(a));
    ranked.truncate(top_n.unwrap_or(usize::MAX));
    let result = |(index, score): (usize, f32)| {
        let mut result = json!({"index": index, "relevance_score": score});
        if returns_documents {
            result["document"] = json!({"text": documents[index]});
        }
        result
    };
    let mut answer = json!({
        "id": new_id("rerank-"),
        "model": model.name,
        "results": Vec::from_iter(ranked.into_iter().map(result)),
        "usage": usage(relevance.tokens),
    });
    add_receipts(&mut answer, call.service.record.transcript().as_ref());
    Ok(Json(answer).into_response())
}

fn document((index, value): (usize, Value)) -> Result<String> {
    if let Value::String(text) = value {
        return Ok(text);
    }
    let path = format!("documents[{index}]");
    if !value.is_object() {
        return Err(ApiError::invalid(&path, "must be a string, or an object with `text`"));
    }
    Fields::new(value, path)?.required("text")
}

fn check_count(param: &str, texts: &[String]) -> Result<()> {
    match texts.len() {
        1..=MAX_TEXTS => Ok(()),
        count => {
            Err(ApiError::invalid(param, format!("has {count} texts; give from 1 to {MAX_TEXTS}")))
        }
    }
}

fn usage(tokens: usize) -> Value {
    json!({"prompt_tokens": tokens, "total_tokens": tokens})
}
