use neap_spark::{Facts, parse_properties};

use crate::assert_refused;

fn read(text: impl AsRef<[u8]>) -> Result<Vec<String>, String> {
    let properties = parse_properties(text.as_ref()).map_err(|invalid| invalid.to_string())?;
    Ok(properties.iter().map(|(name, value)| format!("{name}→{value}")).collect())
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let clean = "spark.app.name 日次 集計\nspark.jars a.jar,b.jar\n";
    let expected = ["spark.app.name→日次 集計", "spark.jars→a.jar,b.jar"];
    let continued = clean.replace(',', ",\\\n    ");
    for text in [
        clean.into(),
        format!("\u{feff}{clean}"),
        continued.replace('\n', "\r\n"),
        continued.replace('\n', "\r"),
        continued,
        clean.replace("name ", "name=").replace("jars ", "jars : "),
        clean.replace("name ", "name\t\t").replace('\n', " \t\x0c\n\n  "),
        clean.replace("日次", "\\u65e5\\u6B21"),
        format!("{}\\", clean.trim_end()),
        format!("# from C:\\users\\ann \\\n! 注释\n{clean}  #spark.jars c.jar"),
    ] {
        assert_eq!(read(&text).unwrap(), expected, "{text:?}");
    }
    let utf16: Vec<u8> = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(read(utf16).unwrap(), expected);
}

#[test]
fn values_are_kept_as_java_keeps_them() {
    for (line, expected) in [
        ("a 4g # why", "a→4g # why"),
        ("a \"x y\"", "a→\"x y\""),
        ("a -Db=c:d", "a→-Db=c:d"),
        ("a C:\\\\tmp", "a→C:\\tmp"),
        ("a \\n", "a→\n"),
        ("a", "a→"),
    ] {
        assert_eq!(read(line).unwrap(), [expected]);
    }
}

#[test]
fn what_would_be_misread_is_refused() {
    assert_refused(read(b"spark.app.name caf\xe9"), "not UTF-8");
    assert_refused(read("\nspark.local.dir C:\\users"), "line 2 has a `\\u` that is no character");
    assert_refused(read("\nspark.driver.memory\u{a0}4g"), "line 2 has a no-break or wide space");
}

#[test]
fn a_later_fact_wins_and_an_unfinished_one_is_left_out() {
    let facts = Facts::parse("application a\nnoise\napplication b\nui /jobs key\nexit 300\ndriver unfini");
    let ui = Some(("/jobs".into(), "key".into()));
    assert_eq!(facts, Facts { application: Some("b".into()), ui, ..Facts::default() });
    assert_eq!(facts.lasting(), "application b\n");
}
