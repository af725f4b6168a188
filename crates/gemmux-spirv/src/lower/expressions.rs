//! Expressions and the intrinsics.

use spirv::{Decoration, Op, StorageClass};

use super::arithmetic::common_type;
use super::memory::Place;
use super::{Lowering, VOID, Value};
use crate::Result;
use crate::module::GLSL;
use crate::syntax::Expr;
use crate::types::{Scalar, Type};

fn as_product(expr: &Expr) -> Option<&[Expr; 2]> {
    match expr {
        Expr::Binary(operator, factors) if &**operator == "*" => Some(factors),
        _ => None,
    }
}

impl Lowering<'_> {
    pub(super) fn value(&mut self, expr: &Expr) -> Result<Value> {
        let value = self.evaluate(expr)?;
        self.read(value)
    }

    /// The value of an initialiser or of a cast.
    pub(super) fn value_as(&mut self, expr: &Expr, ty: &Type) -> Result<Value> {
        let Expr::List(items) = expr else {
            let value = self.value(expr)?;
            return self.convert(value, ty);
        };
        let mut parts = Vec::new();
        for (index, item) in items.iter().enumerate() {
            parts.push(self.value_as(item, &ty.part(index).ok_or("a list is too long")?.0)?);
        }
        self.compute(Op::CompositeConstruct, ty.clone(), &Vec::from_iter(&parts))
    }

    fn place(&mut self, expr: &Expr) -> Result<Place> {
        match self.evaluate(expr)? {
            Value::Stored(place) => Ok(*place),
            _ => Err("a value is not in memory".into()),
        }
    }

    /// The result may be an lvalue.
    pub(super) fn evaluate(&mut self, expr: &Expr) -> Result<Value> {
        match expr {
            Expr::Integer(scalar, value) => Ok(Value::Constant(*scalar, *value)),
            Expr::Real(scalar, value) => Ok(self.real(*scalar, *value)),
            Expr::Name(name) => {
                let local = self.frame.names.iter().rfind(|it| it.0 == *name).map(|it| &it.1);
                local
                    .or(self.globals.get(name))
                    .cloned()
                    .ok_or_else(|| format!("{name} is unknown"))
            }
            Expr::Unary(operator, operand) if &**operator == "&" => {
                Ok(self.place(operand)?.into_pointer())
            }
            Expr::Unary(operator, operand) => match (&**operator, self.value(operand)?) {
                ("*", pointer) => Ok(Value::Stored(Place::behind(pointer)?.into())),
                (_, operand) => self.unary(operator, operand),
            },
            Expr::Binary(operator, operands) => {
                let [left, right] = &**operands;
                let is_commuted = &**operator == "+" && as_product(left).is_some();
                let [left, right] = if is_commuted { [right, left] } else { [left, right] };
                let left = self.value(left)?;
                self.apply(operator, left, right)
            }
            Expr::Assign(operator, operands) => {
                let place = self.place(&operands[0])?;
                let value = if operator.is_empty() {
                    self.value(&operands[1])?
                } else {
                    let old = self.read(Value::Stored(place.clone().into()))?;
                    self.apply(operator, old, &operands[1])?
                };
                self.write(&place, value).map(|()| Value::Stored(place.into()))
            }
            Expr::Choose(parts) => self.choose(parts),
            Expr::Member(whole, name) => {
                let whole = self.evaluate(whole)?;
                self.member(whole, name)
            }
            Expr::Cast(ty, operand) => self.value_as(operand, ty),
            Expr::Call(name, arguments) => match &arguments[..] {
                [Expr::Type(ty), number, operands @ ..] => {
                    let number = number.constant().ok_or("an intrinsic needs a number")?;
                    self.intrinsic(name, (ty.clone(), number as u32), operands)
                }
                _ => self.call(name, arguments).map_err(|cause| format!("{cause}, in {name}")),
            },
            Expr::Type(_) | Expr::List(_) => Err("a type or a list is no value".into()),
        }
    }

    pub(super) fn apply(&mut self, operator: &str, left: Value, right: &Expr) -> Result<Value> {
        if let Some([first, second]) = as_product(right).filter(|_| operator == "+") {
            let factors = [self.value(first)?, self.value(second)?];
            return self.multiply_add(factors, left);
        }
        let right = self.value(right)?;
        self.binary(operator, left, right)
    }

    fn choose(&mut self, [condition, then, otherwise]: &[Expr; 3]) -> Result<Value> {
        let condition = self.value(condition)?;
        let lanes = if let Type::Number(_, lanes) = condition.ty() { lanes } else { 1 };
        let condition = self.convert(condition, &Type::Number(Scalar::Bool, lanes))?;
        if let Value::Constant(_, truth) = condition {
            return self.value(if truth != 0 { then } else { otherwise });
        }
        let effects = self.effects;
        let arms = [self.aside(|it| it.value(then))?, self.aside(|it| it.value(otherwise))?];
        let [first, second] = [0, 1].map(|arm| arms[arm].1.ty());
        let ty = if first == second { first } else { common_type(&first, &second) };
        if self.effects == effects || lanes > 1 {
            let mut values = Vec::new();
            for (code, value) in arms {
                self.module.code.extend(code);
                values.push(self.convert(value, &ty)?);
            }
            return self.compute(Op::Select, ty, &[&condition, &values[0], &values[1]]);
        }
        let result = self.new_variable(ty);
        self.branch(&condition, |it, arm| {
            it.module.code.extend(&arms[arm].0);
            it.write(&result, arms[arm].1.clone())
        })?;
        Ok(Value::Stored(result.into()))
    }

    fn intrinsic(
        &mut self,
        name: &str,
        (ty, number): (Type, u32),
        arguments: &[Expr],
    ) -> Result<Value> {
        let (op, mut operands) = match name {
            "__op" => (Op::from_u32(number).ok_or("there is no such instruction")?, Vec::new()),
            "__glsl" => (Op::ExtInst, vec![GLSL, number]),
            "__input" => (Op::Load, vec![self.input(&ty, number)]),
            _ => return Err(format!("{name} takes no type")),
        };
        for argument in arguments {
            let word = match argument {
                Expr::Call(name, it) if &**name == "__literal" => {
                    it.first().and_then(Expr::constant).ok_or("a literal must be constant")? as u32
                }
                _ => match self.value(argument)? {
                    Value::Pointer(place) => {
                        self.effects += 1;
                        self.pointer_to(&place)?
                    }
                    value if op == Op::Bitcast => return self.bit_cast(value, ty),
                    value => self.id(&value)?,
                },
            };
            operands.push(word);
        }
        if ty != Type::Void {
            return Ok(self.compute_from_words(op, ty, &operands));
        }
        self.effects += 1;
        self.module.emit(op, &operands);
        Ok(VOID)
    }

    fn input(&mut self, ty: &Type, built_in: u32) -> u32 {
        *self.inputs.entry(built_in).or_insert_with(|| {
            let ty = self.module.type_id(ty);
            let variable = self.module.variable(StorageClass::Input, ty, None);
            self.module.decorate(variable, Decoration::BuiltIn, &[built_in]);
            variable
        })
    }
}
