//! OpenAI's Embeddings, and llama-server's own shape for a request with `content`.

use axum::Extension;
use axum::extract::State;
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;
use serde_json::{Value, json};

use super::Api;
use super::field::Field;
use super::vectors::{VectorRequest, Vectors, normalize};
use crate::error::ApiError;
use crate::http::Received;
use crate::requests::Record;

#[derive(Clone, Copy, PartialEq)]
enum Shape {
    Floats,
    Base64,
    LlamaServer,
}

/// As a `Value`, these would take ten times their memory.
#[derive(Serialize)]
#[serde(untagged)]
enum Values {
    Floats(Vec<f32>),
    Base64(String),
    Nested([Vec<f32>; 1]),
}

#[derive(Serialize)]
struct Item {
    object: &'static str,
    index: usize,
    embedding: Values,
}

#[derive(Serialize)]
struct List<'a> {
    object: &'static str,
    data: Vec<Item>,
    model: &'a str,
    usage: Value,
}

pub async fn answer(
    State(api): State<Api>,
    Extension(record): Extension<Record>,
    body: Received,
) -> Result<Response, ApiError> {
    let lease = body.lease.clone();
    let (vectors, shape) = api.vectors(body, &record, read).await?;
    let json = lease.run(move |_| Ok(write(vectors, shape))).await?;
    Ok(lease.respond(json))
}

fn read(request: &Field) -> Result<(VectorRequest, Shape), ApiError> {
    let input = request.any(&["input", "content"]);
    let mut texts = VectorRequest::to_embed(request, &input)?;
    if texts.is_empty() {
        return Err(input.error("must hold at least one text"));
    }
    texts.truncates = request.get("truncate").is_on()?;
    request.get("truncate_prompt_tokens").refuse(0, "send `truncate: true`")?;
    request.get("embd_normalize").refuse(2, "every vector has length 1")?;
    let format = request.get("encoding_format");
    let shape = match format.text()? {
        None | Some("float") if input.path() == "content" => Shape::LlamaServer,
        None | Some("float") => Shape::Floats,
        Some("base64") => Shape::Base64,
        Some(_) => return Err(format.must_be("\"float\" or \"base64\"")),
    };
    Ok((texts, shape))
}

fn write(Vectors { model, vectors, usage }: Vectors, shape: Shape) -> String {
    let mut data = Vec::new();
    for (index, mut vector) in vectors.into_iter().enumerate() {
        normalize(&mut vector);
        let embedding = match shape {
            Shape::Floats => Values::Floats(vector),
            Shape::LlamaServer => Values::Nested([vector]),
            Shape::Base64 => {
                let bytes = Vec::from_iter(vector.into_iter().flat_map(f32::to_le_bytes));
                Values::Base64(BASE64_STANDARD.encode(bytes))
            }
        };
        data.push(Item { object: "embedding", index, embedding });
    }
    let usage = json!({ "prompt_tokens": usage.prompt_tokens, "total_tokens": usage.prompt_tokens });
    let json = match shape {
        Shape::LlamaServer => serde_json::to_string(&data),
        Shape::Floats | Shape::Base64 => {
            serde_json::to_string(&List { object: "list", data, model: &model.name, usage })
        }
    };
    json.expect("its keys are strings")
}
