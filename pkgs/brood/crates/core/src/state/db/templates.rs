//! The rows of templates.

use super::rows::Rows;
use super::template_builds::{self, BuildRecord};
use super::thread::Db;
use crate::error::Result;
use crate::state::spec::Spec;
use brood_api::SetPool;
use brood_api::lenient::{self, Unknown};
use brood_wire::zygote::Shape;
use rusqlite::{Connection, OptionalExtension, Row, params};
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub struct TemplateRow {
    pub name: String,
    pub image: String,
    pub spec: Spec,
    pub pool: Option<SetPool>,
    pub declared: bool,
    pub pool_declared: bool,
    /// The other sizes whose snapshots are kept, oldest first.
    pub sizes: Vec<Shape>,
    /// The first release recorded none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub build: Option<BuildRecord>,
}

impl TemplateRow {
    /// Makes the row of a template from the API, with no pool.
    pub fn new(name: String, image: String, spec: Spec) -> Self {
        Self {
            name,
            image,
            spec,
            pool: None,
            declared: false,
            pool_declared: false,
            sizes: Vec::new(),
            build: None,
        }
    }
}

impl Db {
    pub async fn templates(&self) -> Result<Rows<TemplateRow>> {
        self.run(|db| {
            let mut query =
                db.prepare("SELECT name, image, spec, pool, declared, pool_declared, sizes FROM templates")?;
            let rows = query.query_map([], |row| Ok((row.get(0)?, read(row)?)))?;
            let mut rows = Rows::sort("template", rows.collect::<Result<_, _>>()?);
            for row in &mut rows.readable {
                row.build = template_builds::read(db, &row.name, &row.spec)?;
            }
            Ok(rows)
        })
        .await
    }

    pub async fn put_template(&self, row: TemplateRow) -> Result<()> {
        self.run(move |db| {
            let transaction = db.unchecked_transaction()?;
            let unknown = unknown_of_pool(db, &row.name)?;
            let values = params![
                row.name,
                row.image,
                row.spec.unknown.join(&row.spec)?,
                row.pool.map(|pool| unknown.join(&pool)).transpose()?,
                row.declared,
                row.pool_declared,
                serde_json::to_string(&row.sizes)?
            ];
            let upsert = "INSERT INTO templates (name, image, spec, pool, declared, pool_declared, sizes)
                VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7) ON CONFLICT (name)
                DO UPDATE SET image = ?2, spec = ?3, pool = ?4, declared = ?5, pool_declared = ?6, sizes = ?7";
            db.execute(upsert, values)?;
            if let Some(build) = &row.build {
                template_builds::write(db, &row.name, &row.spec, build)?;
            }
            Ok(transaction.commit()?)
        })
        .await
    }

    pub async fn delete_template(&self, name: String) -> Result<()> {
        self.run(move |db| {
            let transaction = db.unchecked_transaction()?;
            db.execute("DELETE FROM templates WHERE name = ?", [&name])?;
            template_builds::delete(db, &name)?;
            Ok(transaction.commit()?)
        })
        .await
    }
}

/// The outer error is the database's. The inner one is for JSON that cannot be read, which spoils only this row.
fn read(row: &Row) -> rusqlite::Result<serde_json::Result<TemplateRow>> {
    let name = row.get("name")?;
    let image = row.get("image")?;
    let spec: String = row.get("spec")?;
    let pool: Option<String> = row.get("pool")?;
    let declared = row.get("declared")?;
    let pool_declared = row.get("pool_declared")?;
    let sizes: String = row.get("sizes")?;
    let parse = || {
        let (spec, unknown) = Unknown::split(spec.as_bytes())?;
        let pool = pool.map(|pool| lenient::from_slice(pool.as_bytes())).transpose()?;
        let sizes = lenient::from_slice(sizes.as_bytes())?;
        let spec = Spec { unknown, ..spec };
        Ok(TemplateRow { name, image, spec, pool, declared, pool_declared, sizes, build: None })
    };
    Ok(parse())
}

/// Returns the fields that a later release has added to a template's stored pool.
fn unknown_of_pool(db: &Connection, template: &str) -> Result<Unknown> {
    let query = "SELECT pool FROM templates WHERE name = ? AND pool IS NOT NULL";
    let stored: Option<String> = db.query_row(query, [template], |row| row.get(0)).optional()?;
    let split = stored.and_then(|pool| Unknown::split::<SetPool>(pool.as_bytes()).ok());
    Ok(split.map(|(_, unknown)| unknown).unwrap_or_default())
}
