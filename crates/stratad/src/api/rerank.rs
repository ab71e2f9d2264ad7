//! `/v1/rerank`, in the shape that Jina, Cohere and llama-server share.

use axum::Extension;
use axum::extract::State;
use axum::response::Response;
use serde_json::json;

use super::Api;
use super::field::Field;
use super::vectors::{Input, VectorRequest, Vectors};
use crate::error::ApiError;
use crate::http::Received;
use crate::requests::Record;

struct Options {
    top_n: usize,
    /// Empty unless the answer is to repeat them.
    documents: Vec<String>,
}

pub async fn answer(
    State(api): State<Api>,
    Extension(record): Extension<Record>,
    body: Received,
) -> Result<Response, ApiError> {
    let lease = body.lease.clone();
    let (vectors, options) = api.vectors(body, &record, read).await?;
    let json = lease.run(move |_| Ok(write(&vectors, &options))).await?;
    Ok(lease.respond(json))
}

fn read(request: &Field) -> Result<(VectorRequest, Options), ApiError> {
    let query = request.get("query");
    let query = query.text()?.ok_or_else(|| query.must_be("a string"))?;
    let field = request.get("documents");
    let mut documents = Vec::new();
    for document in field.items()? {
        let text = document.value.as_str().or(document.value["text"].as_str());
        documents.push(text.ok_or_else(|| document.must_be("a string, or an object with a `text`"))?.to_owned());
    }
    if documents.is_empty() {
        return Err(field.error("must hold at least one document"));
    }
    let options = Options {
        top_n: request.any(&["top_n", "top_k"]).limit()?.flatten().unwrap_or(usize::MAX),
        documents: if request.get("return_documents").is_on()? { documents.clone() } else { Vec::new() },
    };
    let mut texts = VectorRequest::new(&field, documents.into_iter().map(Input::Text).collect())?;
    texts.query = Some(query.into());
    texts.truncates = request.get("truncate").is_on()?;
    Ok((texts, options))
}

fn write(Vectors { model, vectors, usage }: &Vectors, options: &Options) -> String {
    let mut order = Vec::from_iter(0..vectors.len());
    order.sort_by(|&a, &b| vectors[b][0].total_cmp(&vectors[a][0]));
    let mut results = Vec::new();
    for index in order.into_iter().take(options.top_n) {
        let logit = f64::from(vectors[index][0]);
        let mut result = json!({ "index": index, "relevance_score": 1.0 / (1.0 + (-logit).exp()) });
        if let Some(text) = options.documents.get(index) {
            result["document"] = json!({ "text": text });
        }
        results.push(result);
    }
    let usage = json!({ "prompt_tokens": usage.prompt_tokens, "total_tokens": usage.prompt_tokens });
    json!({ "object": "list", "model": model.name, "results": results, "usage": usage }).to_string()
}
