//! The syntax tree.

use std::collections::{HashMap, HashSet};

use crate::preprocessor::Token;
use crate::types::{Scalar, Type};

#[derive(Default)]
pub(crate) struct Unit {
    pub functions: HashMap<Token, Function>,
    /// The constant arrays outside all functions.
    pub tables: Vec<Declaration>,
}

pub(crate) struct Function {
    pub result: Type,
    pub parameters: Vec<(Token, Type)>,
    pub body: Vec<Statement>,
    /// The names that are assigned to, or whose address is taken. The others need no variable.
    pub mutated: HashSet<Token>,
}

pub(crate) struct Declaration {
    pub name: Token,
    pub ty: Type,
    pub value: Option<Expr>,
}

pub(crate) enum Statement {
    Declare(Vec<Declaration>),
    Evaluate(Expr),
    Block(Vec<Statement>),
    If(Expr, Box<[Statement; 2]>),
    Loop(Box<Loop>),
    Return(Option<Expr>),
    Continue,
}

pub(crate) struct Loop {
    /// The count of its `#pragma unroll`, which is 0 for the whole loop.
    pub unroll: Option<u32>,
    pub start: Statement,
    pub condition: Expr,
    /// A `do` loop has no step, and tests its condition after its body.
    pub step: Option<Expr>,
    pub body: Statement,
}

pub(crate) enum Expr {
    Integer(Scalar, i128),
    Real(Scalar, f64),
    Name(Token),
    /// The first argument of an intrinsic.
    Type(Type),
    /// `-`, `~`, `!`, `*` or `&`.
    Unary(Token, Box<Expr>),
    Binary(Token, Box<[Expr; 2]>),
    /// The token is the binary operator before the `=`, which may be empty.
    Assign(Token, Box<[Expr; 2]>),
    /// `?:`, which `&&` and `||` also become.
    Choose(Box<[Expr; 3]>),
    Member(Box<Expr>, Token),
    Cast(Type, Box<Expr>),
    List(Vec<Expr>),
    Call(Token, Vec<Expr>),
}

pub(crate) fn is_comparison(operator: &str) -> bool {
    matches!(operator, "==" | "!=" | "<" | "<=" | ">" | ">=")
}

/// Applies a binary operator to constants, without wrapping the result.
pub(crate) fn fold(operator: &str, left: i128, right: i128) -> Option<i128> {
    Some(match operator {
        "+" => left + right,
        "-" => left - right,
        "*" => left.wrapping_mul(right),
        "/" => left.checked_div(right)?,
        "%" => left.checked_rem(right)?,
        "&" => left & right,
        "|" => left | right,
        "^" => left ^ right,
        "<<" => left.checked_shl(right.try_into().ok()?)?,
        ">>" => left.checked_shr(right.try_into().ok()?)?,
        "==" => (left == right).into(),
        "!=" => (left != right).into(),
        "<" => (left < right).into(),
        "<=" => (left <= right).into(),
        ">" => (left > right).into(),
        ">=" => (left >= right).into(),
        _ => return None,
    })
}

impl Expr {
    /// The value of a condition of the preprocessor, or of an array's length.
    pub fn constant(&self) -> Option<i128> {
        match self {
            Self::Integer(_, value) => Some(*value),
            Self::Unary(operator, it) if &**operator == "!" => Some((it.constant()? == 0).into()),
            Self::Cast(Type::Number(scalar, 1), it) => Some(scalar.wrap(it.constant()?)),
            Self::Binary(operator, it) => fold(operator, it[0].constant()?, it[1].constant()?),
            Self::Choose(it) => it[if it[0].constant()? != 0 { 1 } else { 2 }].constant(),
            _ => None,
        }
    }
}
