//! A recursive-descent parser, with precedence climbing for the binary operators.

use std::collections::{HashMap, HashSet};
use std::mem;

use crate::Result;
use crate::preprocessor::{Token, UNROLL, is_name};
use crate::syntax::{Declaration, Expr, Function, Loop, Statement, Unit, is_comparison};
use crate::types::{INT, Scalar, Type, UINT, ULONG};

/// The binary operators, from those that bind least.
const LEVELS: [&[&str]; 10] = [
    &["||"],
    &["&&"],
    &["|"],
    &["^"],
    &["&"],
    &["==", "!="],
    &["<", "<=", ">", ">="],
    &["<<", ">>"],
    &["+", "-"],
    &["*", "/", "%"],
];

#[derive(Default)]
struct Parser<'a> {
    tokens: &'a [Token],
    typedefs: HashMap<Token, Type>,
    enumerators: HashMap<Token, i128>,
    mutated: HashSet<Token>,
}

pub(crate) fn parse_unit(tokens: &[Token]) -> Result<Unit> {
    let (mut parser, mut unit) = (Parser { tokens, ..Parser::default() }, Unit::default());
    while !parser.tokens.is_empty() {
        parser.item(&mut unit)?;
    }
    Ok(unit)
}

pub(crate) fn parse_constant(tokens: &[Token]) -> Result<i128> {
    Parser { tokens, ..Parser::default() }.constant()
}

fn number(text: &str) -> Option<Expr> {
    if text.contains('.') {
        return Some(match text.strip_suffix('f') {
            Some(digits) => Expr::Real(Scalar::Float(32), digits.parse::<f32>().ok()?.into()),
            None => Expr::Real(Scalar::Float(64), text.parse().ok()?),
        });
    }
    let digits = text.trim_end_matches('u');
    let hexadecimal = digits.strip_prefix("0x").map(|it| i128::from_str_radix(it, 16));
    let value = hexadecimal.unwrap_or_else(|| digits.parse()).ok()?;
    let mut types = [INT, UINT, ULONG].into_iter().skip(text.len() - digits.len());
    Some(Expr::Integer(types.find(|it| it.wrap(value) == value)?, value))
}

fn dereferenced(pointer: Expr) -> Expr {
    Expr::Unary("*".into(), pointer.into())
}

impl Parser<'_> {
    fn peek(&self) -> &str {
        self.tokens.first().map_or("", |token| token)
    }

    fn next(&mut self) -> Token {
        self.tokens.split_off_first().cloned().unwrap_or_default()
    }

    fn takes(&mut self, token: &str) -> bool {
        self.peek() == token && !self.next().is_empty()
    }

    fn expected(&self, what: &str) -> String {
        format!("expected {what} before `{}`", self.tokens[..self.tokens.len().min(12)].join(" "))
    }

    fn expect(&mut self, token: &str) -> Result<()> {
        if self.takes(token) { Ok(()) } else { Err(self.expected(token)) }
    }

    fn name(&mut self) -> Result<Token> {
        if is_name(self.peek()) { Ok(self.next()) } else { Err(self.expected("a name")) }
    }

    /// Items with commas between them, and then the token `end`.
    fn list<T>(&mut self, end: &str, item: impl Fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.takes(end) {
            items.push(item(self)?);
            if self.peek() != end {
                self.expect(",")?;
            }
        }
        Ok(items)
    }

    fn constant(&mut self) -> Result<i128> {
        self.expression()?.constant().ok_or_else(|| self.expected("a constant"))
    }

    fn item(&mut self, unit: &mut Unit) -> Result<()> {
        if self.takes("enum") {
            self.expect("{")?;
            let names = self.list("}", Self::name)?;
            self.enumerators.extend(names.into_iter().zip(0..));
            return self.expect(";");
        }
        let is_typedef = self.takes("typedef");
        let declaration = self.parameter()?;
        if is_typedef {
            self.typedefs.insert(declaration.name, declaration.ty);
        } else if self.takes("(") {
            let parameters = self.list(")", |it| it.parameter().map(|it| (it.name, it.ty)))?;
            let (body, mutated) = (vec![self.statement()?], mem::take(&mut self.mutated));
            let function = Function { result: declaration.ty, parameters, body, mutated };
            unit.functions.insert(declaration.name, function);
            return Ok(());
        } else {
            unit.tables.push(declaration);
        }
        self.expect(";")
    }

    /// The type that comes next, if one does.
    fn base_type(&mut self) -> Result<Option<Type>> {
        while self.takes("const") || self.takes("volatile") {}
        if self.takes("struct") {
            self.expect("{")?;
            let mut members = Vec::new();
            while !self.takes("}") {
                let base = self.base_type()?.ok_or_else(|| self.expected("a type"))?;
                members
                    .extend(self.list(";", |it| it.declarator(&base).map(|it| (it.name, it.ty)))?);
            }
            return Ok(Some(Type::Struct(members.into())));
        }
        if self.takes("__matrix") {
            self.expect("(")?;
            let arguments = self.list(")", Self::argument)?;
            let sizes =
                Vec::from_iter(arguments.iter().filter_map(|it| Some(it.constant()? as u32)));
            return match (arguments.first(), sizes.try_into()) {
                (Some(Expr::Type(Type::Number(it, 1))), Ok(sizes)) => {
                    Ok(Some(Type::Matrix(*it, sizes)))
                }
                _ => Err(self.expected("a matrix's type and sizes")),
            };
        }
        let named = self.typedefs.get(self.peek()).cloned().or_else(|| Type::named(self.peek()));
        Ok(named.inspect(|_| _ = self.next()))
    }

    fn pointers_to(&mut self, ty: Type) -> Type {
        if self.takes("*") { self.pointers_to(Type::Pointer(ty.into())) } else { ty }
    }

    fn parameter(&mut self) -> Result<Declaration> {
        let base = self.base_type()?.ok_or_else(|| self.expected("a type"))?;
        self.declarator(&base)
    }

    fn declarator(&mut self, base: &Type) -> Result<Declaration> {
        let (element, name, mut lens) = (self.pointers_to(base.clone()), self.name()?, Vec::new());
        while self.takes("[") {
            lens.extend(self.list("]", Self::constant).map(|len| Some(len.first().copied()))?);
        }
        let value = self.takes("=").then(|| self.expression()).transpose()?;
        let listed = if let Some(Expr::List(items)) = &value { items.len() } else { 0 };
        let array_of = |element: Type, len: Option<i128>| {
            Type::Array(element.into(), len.map_or(listed, |len| len as usize))
        };
        Ok(Declaration { name, ty: lens.into_iter().rfold(element, array_of), value })
    }

    fn statement(&mut self) -> Result<Statement> {
        let unroll = self.takes(UNROLL).then(|| self.next().parse().unwrap_or(0));
        if let Some(base) = self.base_type()? {
            return self.list(";", |it| it.declarator(&base)).map(Statement::Declare);
        }
        let nothing = || Statement::Block(Vec::new());
        let statement = if self.takes("{") {
            let mut statements = Vec::new();
            while !self.takes("}") {
                statements.push(self.statement()?);
            }
            return Ok(Statement::Block(statements));
        } else if self.takes("if") {
            let (condition, then) = (self.enclosed("(", ")")?, self.statement()?);
            let otherwise = if self.takes("else") { self.statement()? } else { nothing() };
            return Ok(Statement::If(condition, [then, otherwise].into()));
        } else if self.takes("for") {
            self.expect("(")?;
            let (start, condition) = (self.statement()?, self.expression()?);
            self.expect(";")?;
            let step =
                Some(self.list(")", Self::expression)?.pop().unwrap_or(Expr::Integer(INT, 0)));
            let body = self.statement()?;
            return Ok(Statement::Loop(Loop { unroll, start, condition, step, body }.into()));
        } else if self.takes("do") {
            let body = self.statement()?;
            self.expect("while")?;
            let condition = self.enclosed("(", ")")?;
            Statement::Loop(Loop { unroll, start: nothing(), condition, step: None, body }.into())
        } else if self.takes("return") {
            Statement::Return((self.peek() != ";").then(|| self.expression()).transpose()?)
        } else if self.takes("continue") {
            Statement::Continue
        } else if self.peek() == ";" {
            nothing()
        } else {
            Statement::Evaluate(self.expression()?)
        };
        self.expect(";").map(|()| statement)
    }

    fn enclosed(&mut self, start: &str, end: &str) -> Result<Expr> {
        self.expect(start)?;
        let inside = self.expression()?;
        self.expect(end).map(|()| inside)
    }

    fn note_mutation(&mut self, target: &Expr) {
        match target {
            Expr::Name(name) => _ = self.mutated.insert(name.clone()),
            Expr::Member(whole, _) => self.note_mutation(whole),
            _ => {}
        }
    }

    fn assignment(&mut self, operator: &str, target: Expr, value: Expr) -> Expr {
        self.note_mutation(&target);
        Expr::Assign(operator.into(), [target, value].into())
    }

    fn expression(&mut self) -> Result<Expr> {
        let first = self.binary(0)?;
        if self.peek() == "?" {
            let then = self.enclosed("?", ":")?;
            return Ok(Expr::Choose([first, then, self.expression()?].into()));
        }
        if !self.peek().ends_with('=') || is_comparison(self.peek()) {
            return Ok(first);
        }
        let (operator, value) = (self.next(), self.expression()?);
        Ok(self.assignment(operator.trim_end_matches('='), first, value))
    }

    fn binary(&mut self, least_level: usize) -> Result<Expr> {
        let mut left = self.unary()?;
        let level_of =
            |token: &str| (least_level..LEVELS.len()).find(|&it| LEVELS[it].contains(&token));
        while let Some(level) = level_of(self.peek()) {
            let (operator, right) = (self.next(), self.binary(level + 1)?);
            let truth = |it: Expr| Expr::Cast(Scalar::Bool.into(), it.into());
            left = match &*operator {
                "&&" => Expr::Choose([left, truth(right), Expr::Integer(Scalar::Bool, 0)].into()),
                "||" => Expr::Choose([left, Expr::Integer(Scalar::Bool, 1), truth(right)].into()),
                _ => Expr::Binary(operator, [left, right].into()),
            };
        }
        Ok(left)
    }

    fn unary(&mut self) -> Result<Expr> {
        if matches!(self.peek(), "-" | "~" | "!" | "*" | "&" | "++" | "--") {
            let (operator, operand) = (self.next(), self.unary()?);
            if operator.len() == 2 {
                return Ok(self.assignment(&operator[1..], operand, Expr::Integer(INT, 1)));
            }
            if &*operator == "&" {
                self.note_mutation(&operand);
            }
            return Ok(Expr::Unary(operator, operand.into()));
        }
        let mut expr = if self.takes("(") {
            let inside = self.argument()?;
            self.expect(")")?;
            match inside {
                Expr::Type(ty) => return Ok(Expr::Cast(ty, self.unary()?.into())),
                inside => inside,
            }
        } else {
            self.primary()?
        };
        loop {
            expr = match self.peek() {
                "[" => {
                    dereferenced(Expr::Binary("+".into(), [expr, self.enclosed("[", "]")?].into()))
                }
                "." | "->" => {
                    let whole = if &*self.next() == "." { expr } else { dereferenced(expr) };
                    Expr::Member(whole.into(), self.name()?)
                }
                "++" | "--" => {
                    // No kernel uses the old value, so the expression has none.
                    let operator = self.next();
                    let step = self.assignment(&operator[1..], expr, Expr::Integer(INT, 1));
                    Expr::Cast(Type::Void, step.into())
                }
                _ => return Ok(expr),
            };
        }
    }

    fn argument(&mut self) -> Result<Expr> {
        match self.base_type()? {
            Some(base) => Ok(Expr::Type(self.pointers_to(base))),
            None => self.expression(),
        }
    }

    fn primary(&mut self) -> Result<Expr> {
        if self.takes("{") {
            return self.list("}", Self::expression).map(Expr::List);
        }
        if let Some(number) = number(self.peek()) {
            self.next();
            return Ok(number);
        }
        let name = self.name()?;
        Ok(match self.enumerators.get(&name).copied() {
            Some(value) => Expr::Integer(INT, value),
            None if matches!(&*name, "true" | "false") => {
                Expr::Integer(Scalar::Bool, (&*name == "true").into())
            }
            None if self.takes("(") => Expr::Call(name, self.list(")", Self::argument)?),
            None => Expr::Name(name),
        })
    }
}
