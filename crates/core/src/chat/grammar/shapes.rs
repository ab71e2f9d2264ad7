//! A schema as a graph of shapes, with its references followed and its `allOf`s and choices multiplied out.
//!
//! That is where a schema's cost can explode, so it is done here, within the allowance, and llguidance is left no two
//! schemas to intersect. A keyword that no grammar can enforce is left out, and takes no other with it.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::limits::{self, Limit, Trials};
use crate::chat::schema::keywords::{self, TYPES, allows_type, identity, is_schema, list, members, type_of};
use crate::chat::schema::{Allowance, Checker, Fault, MAX_PATTERN_BYTES};

/// An index into the shapes.
pub(super) type ShapeId = usize;
pub(super) const ANY: ShapeId = 0;
pub(super) const NEVER: ShapeId = 1;

/// llguidance compares each of an object's patterns with every other.
const MAX_NAME_PATTERNS: usize = 8;
/// Its work on an object grows with the square of the properties. So many pairs count as one part.
const PAIRS_PER_PART: usize = 2048;
const STRUCTURE: &str =
    "type enum const not required properties patternProperties additionalProperties prefixItems items";

pub enum Shape {
    Choice(Vec<ShapeId>),
    Plain(Box<Plain>),
}

/// What a value must be, with no choice left.
#[derive(Clone)]
pub struct Plain {
    pub types: Vec<&'static str>,
    /// An `enum` alone, or the keywords that hold no schema.
    pub limits: Vec<Limit>,
    pub properties: Vec<Property>,
    pub pattern_properties: Vec<(String, ShapeId)>,
    pub other_properties: ShapeId,
    pub first_items: Vec<ShapeId>,
    pub other_items: ShapeId,
}

#[derive(Clone)]
pub struct Property {
    pub name: String,
    pub shape: ShapeId,
    pub is_required: bool,
}

pub struct Shapes {
    pub all: Vec<Shape>,
    pub root: ShapeId,
}

/// Everything that applies to one value.
#[derive(Clone, Default)]
struct Demands<'a> {
    /// Only their own keywords count, because their references and lists have been followed.
    parts: Vec<&'a Value>,
    /// The lists of `anyOf` and `oneOf` that are not yet decided.
    choices: Vec<&'a Value>,
}

struct Builder<'a, 'b> {
    checker: Checker<'a>,
    allowance: &'b mut Allowance,
    trials: Trials,
    shapes: Vec<Shape>,
    known: HashMap<[Vec<*const Value>; 2], ShapeId>,
    levels_left: usize,
}

impl Shapes {
    /// Below so many `levels`, any value is allowed.
    pub fn of(schema: &Value, levels: usize, allowance: &mut Allowance) -> Result<Self, Fault> {
        let mut builder = Builder {
            checker: Checker::new(schema, allowance.clone()),
            allowance,
            trials: Trials::default(),
            shapes: vec![Shape::Plain(Plain::any().into()), Shape::Choice(Vec::new())],
            known: HashMap::new(),
            levels_left: levels,
        };
        let root = builder.shape(Demands::default(), vec![schema])?;
        Ok(Self { all: builder.shapes, root })
    }

    /// The plain shapes that `id` chooses among.
    pub fn options(&self, id: ShapeId, allowance: &mut Allowance) -> Result<Vec<&Plain>, Fault> {
        let mut options = Vec::new();
        let mut seen = HashSet::new();
        let mut open = vec![id];
        while let Some(id) = open.pop() {
            allowance.spend(1)?;
            match &self.all[id] {
                _ if !seen.insert(id) => {}
                Shape::Choice(more) => open.extend(more.iter().rev()),
                Shape::Plain(plain) => options.push(&**plain),
            }
        }
        Ok(options)
    }
}

impl Plain {
    fn any() -> Self {
        Self {
            types: TYPES.into(),
            limits: Vec::new(),
            properties: Vec::new(),
            pattern_properties: Vec::new(),
            other_properties: ANY,
            first_items: Vec::new(),
            other_items: ANY,
        }
    }

    pub fn limit(&self, keyword: &str) -> impl Iterator<Item = &Value> {
        self.limits.iter().filter(move |limit| limit.0 == keyword).map(|limit| &limit.1)
    }

    /// What it costs to write this into a grammar.
    pub fn spend(&self, allowance: &mut Allowance) -> Result<(), Fault> {
        allowance.spend(1 + self.first_items.len() + self.properties.len().pow(2) / PAIRS_PER_PART)?;
        for property in &self.properties {
            allowance.spend_text(property.name.len())?;
        }
        for (pattern, _) in &self.pattern_properties {
            allowance.spend_pattern(pattern.len())?;
        }
        limits::spend(&self.limits, allowance)
    }
}

impl<'a> Builder<'a, '_> {
    /// The shape of the values that meet the demands, and these schemas too.
    fn shape(&mut self, mut demands: Demands<'a>, schemas: Vec<&'a Value>) -> Result<ShapeId, Fault> {
        self.allowance.spend(demands.parts.len() + demands.choices.len())?;
        self.gather(schemas, &mut demands)?;
        if demands.parts.iter().any(|part| **part == false) {
            return Ok(NEVER);
        }
        let key =
            [&demands.parts, &demands.choices].map(|all| Vec::from_iter(all.iter().copied().map(std::ptr::from_ref)));
        if let Some(&id) = self.known.get(&key) {
            return Ok(id);
        }
        if self.levels_left == 0 || key.iter().all(Vec::is_empty) {
            return Ok(ANY);
        }
        // A recursive schema finds this place while its shape is still being built.
        let mut id = self.shapes.len();
        self.shapes.push(Shape::Choice(Vec::new()));
        self.known.insert(key.clone(), id);
        self.levels_left -= 1;
        let shape = if demands.choices.is_empty() { self.plain(&demands.parts)? } else { self.choice(demands)? };
        self.levels_left += 1;
        match shape {
            Some(shape) => self.shapes[id] = shape,
            None => id = NEVER,
        }
        self.known.insert(key, id);
        Ok(id)
    }

    fn gather(&mut self, mut open: Vec<&'a Value>, demands: &mut Demands<'a>) -> Result<(), Fault> {
        let mut seen: HashSet<_> =
            demands.parts.iter().chain(&demands.choices).copied().map(std::ptr::from_ref).collect();
        open.reverse();
        while let Some(schema) = open.pop() {
            self.allowance.spend(1)?;
            if !seen.insert(schema) {
                continue;
            }
            if *schema == false || STRUCTURE.split(' ').chain(limits::keywords()).any(|key| schema.get(key).is_some()) {
                demands.parts.push(schema);
            }
            for choice in [&schema["anyOf"], &schema["oneOf"]] {
                if !list(choice).is_empty() && seen.insert(choice) {
                    demands.choices.push(choice);
                }
            }
            open.extend(list(&schema["allOf"]).iter().rev());
            open.extend(self.checker.references.targets(schema).into_iter().flatten());
        }
        Ok(())
    }

    /// `None` if no value fits.
    fn choice(&mut self, mut demands: Demands<'a>) -> Result<Option<Shape>, Fault> {
        let mut options = Vec::new();
        for option in list(demands.choices.remove(0)) {
            options.push(self.shape(demands.clone(), vec![option])?);
        }
        options.retain(|&option| option != NEVER);
        Ok((!options.is_empty()).then_some(Shape::Choice(options)))
    }

    /// `None` if no value fits.
    fn plain(&mut self, parts: &[&'a Value]) -> Result<Option<Shape>, Fault> {
        let mut plain = Plain::any();
        for part in parts {
            self.allowance.spend(list(&part["type"]).len() / TYPES.len())?;
            plain.types.retain(|name| allows_type(part, name));
        }
        if let Some(mut values) = self.values(parts)? {
            values.retain(|value| plain.types.contains(&type_of(value)));
            for part in parts {
                values.retain(|value| self.allowance.check_time().is_ok() && !self.checker.rules_out(part, value));
            }
            self.allowance.check_time()?;
            plain.types.retain(|&name| values.iter().any(|value| type_of(value) == name));
            plain.limits.push(("enum", values.into_iter().cloned().collect()));
        } else {
            if plain.types.contains(&"object") {
                self.object(parts, &mut plain)?;
            }
            if plain.types.contains(&"array") {
                self.array(parts, &mut plain)?;
            }
            plain.limits = limits::of(parts, plain.properties.len());
        }
        if plain.types.is_empty() {
            return Ok(None);
        }
        self.trials.keep_enforceable(&mut plain, self.allowance)?;
        Ok(Some(Shape::Plain(plain.into())))
    }

    /// The values that every `enum` and `const` lists, if there is one.
    fn values(&mut self, parts: &[&'a Value]) -> Result<Option<Vec<&'a Value>>, Fault> {
        let mut common: Option<Vec<&Value>> = None;
        let lists =
            parts.iter().flat_map(|part| [list(&part["enum"]), part.get("const").map_or(&[], std::slice::from_ref)]);
        for listed in lists.filter(|listed| !listed.is_empty()) {
            let mut identities = HashSet::new();
            for value in listed {
                let identity = identity(value);
                self.allowance.spend_text(identity.len())?;
                identities.insert(identity);
            }
            match &mut common {
                Some(values) => values.retain(|value| identities.contains(&identity(value))),
                None => common = Some(listed.iter().collect()),
            }
        }
        Ok(common)
    }

    fn object(&mut self, parts: &[&'a Value], plain: &mut Plain) -> Result<(), Fault> {
        // Which names a pattern takes is not worked out, so a part with patterns says nothing of others' names.
        let has_patterns = |part: &&Value| members(&part["patternProperties"]).next().is_some();
        let of_others = |part: &'a Value| {
            Some(&part["additionalProperties"]).filter(|inner| is_schema(inner) && !has_patterns(&part))
        };
        let required = Vec::from_iter(parts.iter().flat_map(|part| list(&part["required"])).map(Value::as_str));
        self.allowance.spend(required.len())?;
        let is_required: HashSet<_> = required.iter().flatten().copied().collect();
        let described = parts.iter().flat_map(|part| members(&part["properties"])).map(|(name, _)| name.as_str());
        let mut seen = HashSet::new();
        for name in described.chain(required.into_iter().flatten()) {
            self.allowance.spend_text(name.len())?;
            if !seen.insert(name) {
                continue;
            }
            self.allowance.spend(parts.len() - 1)?;
            let schemas = parts.iter().filter_map(|&part| part["properties"].get(name).or(of_others(part)));
            let shape = self.shape(Demands::default(), schemas.collect())?;
            let is_required = is_required.contains(name);
            if shape == NEVER && is_required {
                plain.types.retain(|&name| name != "object");
                plain.properties.clear();
                return Ok(());
            }
            plain.properties.push(Property { name: name.into(), shape, is_required });
        }

        let others: Vec<_> = parts.iter().copied().filter_map(of_others).collect();
        plain.other_properties = self.shape(Demands::default(), others.clone())?;
        let Some(part) = parts.iter().copied().find(has_patterns) else { return Ok(()) };
        let patterns = Vec::from_iter(members(&part["patternProperties"]).take(MAX_NAME_PATTERNS + 1));
        let is_small = patterns.len() <= MAX_NAME_PATTERNS
            && patterns.iter().all(|(pattern, _)| pattern.len() <= MAX_PATTERN_BYTES);
        if !is_small || !self.trials.are_disjoint(patterns.iter().map(|(pattern, _)| *pattern), self.allowance)? {
            return Ok(());
        }
        let mut with_others = |schema| self.shape(Demands::default(), [&others[..], &[schema]].concat());
        for (pattern, schema) in patterns {
            plain.pattern_properties.push((pattern.clone(), with_others(schema)?));
        }
        plain.other_properties = with_others(&part["additionalProperties"])?;
        Ok(())
    }

    fn array(&mut self, parts: &[&'a Value], plain: &mut Plain) -> Result<(), Fault> {
        let lists = Vec::from_iter(parts.iter().map(|part| keywords::items(part)));
        let at = |index: usize| Vec::from_iter(lists.iter().map(|(first, rest)| first.get(index).unwrap_or(rest)));
        let longest = lists.iter().map(|(first, _)| first.len()).max().unwrap_or(0);
        for index in 0..longest {
            plain.first_items.push(self.shape(Demands::default(), at(index))?);
        }
        plain.other_items = self.shape(Demands::default(), at(longest))?;
        Ok(())
    }
}
