//! Splits the source into tokens, follows its conditions, and expands its macros.

use std::collections::HashMap;
use std::rc::Rc;

use crate::{Result, parser};

pub(crate) type Token = Rc<str>;

/// `#pragma unroll` becomes this token and a count, which is 0 for the whole loop.
pub(crate) const UNROLL: &str = "__unroll";

const LONG_OPERATORS: [&str; 21] = [
    "<<=", ">>=", "<<", ">>", "<=", ">=", "==", "!=", "&&", "||", "++", "--", "->", "+=", "-=",
    "*=", "/=", "&=", "|=", "^=", "##",
];

pub(crate) fn is_name(token: &str) -> bool {
    token.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
}

fn token_len(text: &str) -> usize {
    let is_number = text.starts_with(|c: char| c.is_ascii_digit());
    let continues = |(at, c): (usize, char)| {
        let follows_exponent = text[..at].ends_with('e') && !text.starts_with("0x");
        let is_in_number = c == '.' || (matches!(c, '+' | '-') && follows_exponent);
        c.is_ascii_alphanumeric() || c == '_' || (is_number && is_in_number)
    };
    match text.char_indices().find(|&it| !continues(it)) {
        Some((0, c)) => LONG_OPERATORS
            .iter()
            .find(|&it| text.starts_with(it))
            .map_or(c.len_utf8(), |it| it.len()),
        end => end.map_or(text.len(), |(at, _)| at),
    }
}

fn tokenise(mut line: &str) -> Vec<Token> {
    let mut tokens = Vec::new();
    loop {
        line = line.trim_start();
        if line.is_empty() || line.starts_with("//") {
            return tokens;
        }
        let (token, rest) = line.split_at(token_len(line));
        tokens.push(token.into());
        line = rest;
    }
}

/// Splits the arguments that `tokens` starts with, after the opening bracket, from what follows.
fn split_arguments(tokens: &[Token]) -> Result<(Vec<&[Token]>, &[Token])> {
    let (mut arguments, mut start, mut depth) = (Vec::new(), 0, 0);
    for (at, token) in tokens.iter().enumerate() {
        match (&**token, depth) {
            (")" | ",", 0) => {
                arguments.push(&tokens[start..at]);
                start = at + 1;
                if &**token == ")" {
                    return Ok((arguments, &tokens[start..]));
                }
            }
            ("(", _) => depth += 1,
            (")", _) => depth -= 1,
            _ => {}
        }
    }
    Err("a macro's arguments don't end".into())
}

struct Macro {
    parameters: Option<Vec<Token>>,
    body: Vec<Token>,
}

#[derive(Default)]
struct Macros(HashMap<Token, Macro>);

impl Macros {
    fn define(&mut self, line: &str, tokens: &[Token]) -> Result<()> {
        let (name, rest) = tokens.split_first().ok_or("#define has no name")?;
        let after_name =
            line.split_once("define").map_or("", |it| &it.1.trim_start()[name.len()..]);
        let (parameters, body) = match after_name.starts_with('(') {
            true => {
                split_arguments(&rest[1..]).map(|(names, body)| (Some(names.concat()), body))?
            }
            false => (None, rest),
        };
        self.0.insert(name.clone(), Macro { parameters, body: body.to_vec() });
        Ok(())
    }

    /// A macro is not expanded within itself, so `active` lists those under way.
    fn expand(&self, mut tokens: &[Token], active: &mut Vec<Token>) -> Result<Vec<Token>> {
        let mut output = Vec::new();
        while let Some((token, rest)) = tokens.split_first() {
            tokens = rest;
            let is_called = rest.first().is_some_and(|next| &**next == "(");
            let body = match self.0.get(token).filter(|_| !active.contains(token)) {
                Some(Macro { parameters: None, body }) => body.clone(),
                Some(Macro { parameters: Some(names), body }) if is_called => {
                    let arguments;
                    (arguments, tokens) = split_arguments(&rest[1..])?;
                    self.substitute(body, (names, &arguments), active)?
                }
                _ => {
                    output.push(token.clone());
                    continue;
                }
            };
            active.push(token.clone());
            output.extend(self.expand(&body, active)?);
            active.pop();
        }
        Ok(output)
    }

    fn substitute(
        &self,
        body: &[Token],
        (names, arguments): (&[Token], &[&[Token]]),
        active: &mut Vec<Token>,
    ) -> Result<Vec<Token>> {
        let (mut output, mut pastes) = (Vec::<Token>::new(), false);
        for token in body {
            let mut piece = match names.iter().zip(arguments).find(|it| it.0 == token) {
                Some((_, argument)) => self.expand(argument, active)?,
                None if &**token == "##" => Vec::new(),
                None => vec![token.clone()],
            };
            if let Some(last) = output.last_mut().filter(|_| pastes && !piece.is_empty()) {
                *last = format!("{last}{}", piece.remove(0)).into();
            }
            output.extend(piece);
            pastes = &**token == "##";
        }
        Ok(output)
    }

    fn is_true(&self, mut condition: &[Token]) -> Result<bool> {
        let mut tokens = Vec::new();
        while let Some((token, rest)) = condition.split_first() {
            let (token, rest) = match (&**token, rest) {
                ("defined", [_, name, _, rest @ ..]) => {
                    (u8::from(self.0.contains_key(name)).to_string().into(), rest)
                }
                _ => (token.clone(), rest),
            };
            tokens.push(token);
            condition = rest;
        }
        let mut tokens = self.expand(&tokens, &mut Vec::new())?;
        tokens.iter_mut().filter(|it| is_name(it)).for_each(|unknown| *unknown = "0".into());
        Ok(parser::parse_constant(&tokens)? != 0)
    }
}

/// The state of an `#if`.
#[derive(Clone, Copy, PartialEq)]
enum Branch {
    Taking,
    Seeking,
    Done,
}

pub(crate) fn preprocess(source: &str) -> Result<Vec<Token>> {
    let (mut macros, mut branches) = (Macros::default(), Vec::new());
    let (mut output, mut pending) = (Vec::new(), Vec::new());
    // A checkout on Windows may have other line ends.
    for line in source.replace('\r', "").replace("\\\n", " ").lines() {
        let tokens = tokenise(line);
        let is_taken = branches.last().is_none_or(|&it| it == Branch::Taking);
        let (directive, rest) = match &tokens[..] {
            [hash, directive, rest @ ..] if &**hash == "#" => (&**directive, rest),
            _ => {
                pending.extend(tokens.into_iter().filter(|_| is_taken));
                continue;
            }
        };
        output.extend(macros.expand(&std::mem::take(&mut pending), &mut Vec::new())?);
        let decide = |is_true| if is_true { Branch::Taking } else { Branch::Seeking };
        match (directive, branches.last_mut()) {
            ("if", _) if !is_taken => branches.push(Branch::Done),
            ("if", _) => branches.push(decide(macros.is_true(rest)?)),
            ("elif" | "else", Some(branch @ Branch::Seeking)) => {
                *branch = decide(directive == "else" || macros.is_true(rest)?);
            }
            ("elif" | "else", Some(branch)) => *branch = Branch::Done,
            ("endif", Some(_)) => _ = branches.pop(),
            _ if !is_taken => {}
            ("define", _) => macros.define(line, rest)?,
            ("pragma", _) => {
                pending = vec![UNROLL.into(), rest.get(1).cloned().unwrap_or("0".into())]
            }
            _ => return Err(line.into()),
        }
    }
    output.extend(macros.expand(&pending, &mut Vec::new())?);
    Ok(output)
}
