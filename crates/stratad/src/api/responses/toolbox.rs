//! The Responses API's function, custom, namespace and client-run tools, as the flat functions that a model knows.

use std::collections::HashMap;

use strata_core::chat::{Tool, ToolInput, regex_grammar};

use crate::api::client_tools::{self, ClientTool};
use crate::api::field::Field;
use crate::api::{content, tools};
use crate::error::ApiError;

/// How the client knows each tool, by the name that the model knows.
#[derive(Default)]
pub struct Toolbox(HashMap<String, Origin>);

#[derive(Clone)]
pub struct Origin {
    pub name: String,
    pub namespace: Option<String>,
    pub form: Form,
}

#[derive(Clone, Copy)]
pub enum Form {
    Function,
    Custom,
    ClientRun(&'static ClientTool),
}

impl Toolbox {
    /// Adds a list of tools, without the hosted ones.
    pub fn add(&mut self, list: &Field, all: &mut Vec<Tool>) -> Result<(), ApiError> {
        for field in list.items()? {
            if field.kind() != Some("namespace") {
                all.extend(self.add_one(&field, None)?);
                continue;
            }
            let namespace = tools::name(&field.get("name"))?;
            let first = all.len();
            for member in field.get("tools").items()? {
                all.extend(self.add_one(&member, Some(&namespace))?);
            }
            // The namespace's description is said once.
            if let Some(tool) = all.get_mut(first) {
                let own = tool.description.take().unwrap_or_default();
                tool.description = Some(content::joined(field.get("description").string()?, &own));
            }
        }
        Ok(())
    }

    pub fn origin(&self, name: &str) -> Origin {
        self.0.get(name).cloned().unwrap_or_else(|| Origin { name: name.into(), namespace: None, form: Form::Function })
    }

    fn add_one(&mut self, field: &Field, namespace: Option<&str>) -> Result<Option<Tool>, ApiError> {
        let (mut tool, form) = match field.kind() {
            None | Some("function") => (tools::function(field, "parameters")?, Form::Function),
            Some("custom") => {
                (tools::named(field, ToolInput::Text { grammar: grammar(&field.get("format"))? })?, Form::Custom)
            }
            Some(_) => {
                let Some(known) = client_tools::openai(field) else { return Ok(None) };
                (known.tool(known.kind.clone(), field)?, Form::ClientRun(known))
            }
        };
        let origin = Origin { name: tool.name, namespace: namespace.map(String::from), form };
        tool.name = flat_name(namespace, &origin.name);
        Ok(self.0.insert(tool.name.clone(), origin).is_none().then_some(tool))
    }
}

/// The model's name for the tool that a call or a tool choice refers to.
pub fn name_of(field: &Field) -> Result<String, ApiError> {
    Ok(flat_name(field.get("namespace").text()?, &field.get("name").string()?))
}

fn flat_name(namespace: Option<&str>, name: &str) -> String {
    match namespace.map(|namespace| namespace.trim_end_matches('_')) {
        None | Some("") => name.into(),
        Some(namespace) => format!("{namespace}__{name}"),
    }
}

fn grammar(format: &Field) -> Result<Option<String>, ApiError> {
    let is_regex = format.get("syntax").text()? == Some("regex");
    Ok(format.get("definition").text()?.map(|text| if is_regex { regex_grammar(text) } else { text.into() }))
}
