#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "runtime/stages/record_reader.hpp"
#include "tests/support/files.hpp"

namespace spillway::test {
namespace {

class rows : public testing::Test {
 protected:
  std::unique_ptr<record_reader> open(const std::string& text) const {
    return is_json ? read_json_records(folder.write("t", text))
                   : read_csv_records(folder.write("t", text), wanted);
  }

  static json rest_of(record_reader& records) {
    json found = json::array();
    while (const std::optional<task> record = records.next()) {
      found.push_back(record->fields());
    }
    return found;
  }

  /// As text, so that 7 differs from 7.0.
  void expect_records(const std::string& text, const char* expected) const {
    EXPECT_EQ(rest_of(*open(text)).dump(), json::parse(expected).dump()) << text;
  }

  static void expect_failure(const std::function<void()>& attempt, const std::string& cause) {
    try {
      attempt();
      ADD_FAILURE() << "not refused: " << cause;
    } catch (const std::runtime_error& error) {
      EXPECT_NE(std::string(error.what()).find("/t: " + cause), std::string::npos) << error.what();
    }
  }

  void expect_refused(const std::string& text, const std::string& cause) const {
    expect_failure([&] { rest_of(*open(text)); }, cause);
  }

  task state_after(const std::string& text, std::size_t count) const {
    const auto records = open(text);
    for (std::size_t read = 0; read < count; ++read) {
      records->next();
    }
    return records->save();
  }

  json resume(const std::string& text, const task& state) const {
    const auto records = open(text);
    records->restore(state);
    return rest_of(*records);
  }

  /// More rows than are looked at to learn what the columns hold.
  static std::string long_table() {
    std::string text = "n,name\r\n";
    for (int row = 0; row < 50'000; ++row) {
      text += std::to_string(row) + ",\"a\r\nb\"\r\n";
    }
    return text;
  }

  scratch_folder folder;
  table_options wanted;
  bool is_json = false;
};

TEST_F(rows, a_table_gives_the_same_records_however_it_was_saved) {
  for (const char* text : {
           "user,ms,price\nann,1250,1234.5\nbob,7,0.25\n",
           "\uFEFFuser,ms,price\r\nann,1250,1234.5\r\nbob,7,0.25",
           "user,ms,price\rann,1250,1234.5\rbob,7,0.25\r",
           "user,ms,price\r\r\nann,1250,1234.5\r\r\nbob,7,0.25\r\r\n",
           "\n user , ms,price\n\n ann ,1250.0,1.2345e3\n  \nbob, 7,.25\n,,\n",
           R"("user","ms","price")"
           "\n"
           R"("ann","1,250","1,234.5")"
           "\n"
           R"("bob","7","0.25")",
           "user,ms,price,\nann,1250,1234.5,\nbob,7,0.25,\n",
           "user,ms,price\nann,1250,1234.5,\nbob,7,0.25,\n",
           ",user,ms,price\n,ann,1250,1234.5\n,bob,7,0.25\n",
           "user\tms\tprice\nann\t1250\t1234.5\nbob\t7\t0.25\n",
           "sep=;\nuser;ms;price\nann;1.250;1.234,5\nbob;7;0,25\n",
           "user;ms;price\nann;1\u00a0250;1\u202f234,5\nbob;7;0,25\n",
           "Visits,,\nExported,2024-01-31,\n,,\nuser,ms,price\nann,1250,1234.5\nbob,7,0.25\n",
           "# by ann, bob, cy\nuser,ms,price\nann,1250,1234.5\n# lunch\nbob,7,0.25\n",
           "user,ms,price\nann,1250,1234.5\nuser,ms,price\nbob,7,0.25\n",
           "user,ms,price\nann,1250,1234.5\nbob,7,0.25\nTotal,1257,1234.75\n\n",
       }) {
    expect_records(text, R"([{"user": "ann", "ms": 1250, "price": 1234.5},
                             {"user": "bob", "ms": 7, "price": 0.25}])");
  }
}

TEST_F(rows, quotes_keep_separators_line_breaks_and_spaces) {
  expect_records("a,b\n\"x,y;z\",\"one\r\n\ntwo\"\n\"say \"\"hi\"\"\",\" 5\"\" \"\n",
                 R"([{"a": "x,y;z", "b": "one\r\n\ntwo"}, {"a": "say \"hi\"", "b": " 5\" "}])");
  expect_records("\"a;1\";b\n\"x;y\";p,q\n", R"([{"a;1": "x;y", "b": "p,q"}])");
}

TEST_F(rows, a_column_has_one_type_and_no_identifier_is_damaged) {
  expect_records(
      "user,id,phone,name,ok,n,ns\n"
      "7,1,+4930123456,NA,TRUE,n/a,1706745540000000001\n"
      "007,12345678901234567890,030 123 456,Bo,false,-2,\n",
      R"([{"user": "7", "id": "1", "phone": "+4930123456", "name": "NA", "ok": true, "n": null,
           "ns": 1706745540000000001},
          {"user": "007", "id": "12345678901234567890", "phone": "030 123 456", "name": "Bo",
           "ok": false, "n": -2, "ns": null}])");
  wanted = {.text = {"Version"}, .numbers = {"month"}};
  expect_records("version,month\n1.10,01\n", R"([{"version": "1.10", "month": 1}])");
}

TEST_F(rows, what_only_resembles_a_header_a_comment_or_a_total_is_kept) {
  expect_records("word\nword\n# x\n", R"([{"word": "word"}, {"word": "# x"}])");
  expect_records("#,n\n1,2\n", R"([{"#": 1, "n": 2}])");
  expect_records("word,n\na,2\ntotal,2\nsum,9\n",
                 R"([{"word": "a", "n": 2}, {"word": "total", "n": 2}, {"word": "sum", "n": 9}])");
  expect_records(",a\n0,x\n", R"([{"column_1": 0, "a": "x"}])");
  expect_records("a,b\n", "[]");
}

TEST_F(rows, options_settle_the_header_the_names_and_the_decimal_mark) {
  wanted = {.columns = {"user", "ms"}};
  expect_records("Who,,Cost\nUSER,x,x,Ms\nann,1,2,3\n", R"([{"user": "ann", "ms": 3}])");
  expect_refused("user,mss\nann,1\n", R"(`columns` lists "ms", but there is no such column. Did)");
  wanted.header = 0;
  expect_records("ann,3\n", R"([{"user": "ann", "ms": 3}])");
  wanted = {.header = 1, .habit = notation::european};
  expect_records("land,2024\nde,\"1,250\"\n", R"([{"land": "de", "2024": 1.25}])");
}

TEST_F(rows, times_become_unix_seconds_in_any_usual_spelling) {
  wanted = {.times = {"at"}};
  for (const std::string cells :
       {"2024-02-01 00:00:00\n2024-01-31T23:59:59.5Z", "01/02/2024\n31/01/2024 23:59:59.5",
        "2/1/2024 12:00 AM\n1/31/2024 11:59:59.5 PM", "1706745600000\n1706745599500"}) {
    expect_records("at\n" + cells, R"([{"at": 1706745600}, {"at": 1706745599.5}])");
  }
  expect_refused("at\n01/02/2024\n", R"(row 2, column 1 ("at"): "01/02/2024" may have the day)");
  expect_refused("at\n45322.76\n", R"(row 2, column 1 ("at"): "45322.76" is too small)");
  expect_refused("at\nsoon\n", R"(row 2, column 1 ("at"): "soon" is not a time)");
}

TEST_F(rows, a_bad_table_is_refused_with_the_row_and_the_cause) {
  expect_refused("", "the file is empty");
  expect_refused("a,b\nx,1\ny\nz,3\n", "row 3 has 1 cell, but the table has 2 columns");
  expect_refused("a,b\nx,1\ny,y,2\nz,3\n", "row 3 has 3 cells, but the table has 2 columns");
  expect_refused("a,b\nx,1\ny,y,\nz,3\n", "row 3 has 3 cells");
  expect_refused("a,b,a\nx,y,z\n", R"(row 1 has two columns "a")");
  expect_refused("a,b\n\"x\ny\",1\nz,\"2\n", "row 3 opens a quote that is never closed");
  expect_refused("a,b\nx,1\ncaf\xE9,2\n", "row 3, column 1: the text is not UTF-8");
  expect_refused("a,b\nx,1\ny,about 5\nz,3\n", R"(row 3, column 2 ("b"): "about 5" is not a num)");
  expect_refused("a,b\n,ms\nx,1\nz,3\n", R"(row 2, column 2 ("b"): "ms" is not a number)");
  expect_refused(long_table() + "007,x\n", R"(row 50002, column 1 ("n"): "007" would lose digits)");
}

TEST_F(rows, what_has_two_meanings_is_not_guessed) {
  expect_refused("ann,3\nbob,4\n", "row 1 holds a number or a date, so it may not be a header");
  expect_refused("a,b\nx,y,z\np,q,r\n", "row 1 has 2 cells and row 2 has 3, so either may be");
  expect_refused("Guests\n\nname\nann\n", "row 1 may be the header, or a title");
  expect_refused("a,b\nx,\"1,250\"\n", R"(row 2, column 2 ("b"): "1,250" has more than one)");
  expect_refused("a,b\nx,\"1,2\"\n", R"(row 2, column 2 ("b"): "1,2" has more than one)");
  expect_refused("a;b\nx;1.250\n", R"(row 2, column 2 ("b"): "1.250" has more than one)");
}

TEST_F(rows, json_lines_keep_their_values) {
  is_json = true;
  expect_records(
      "\uFEFF{\"a\": [1, {\"b\": [[], null]}, 2.5], \"c\": \"007\"}\r\n \n{}\r"
      "{\"id\": 123456789012345678901, \"ok\": true}",
      R"([{"a": [1, {"b": [[], null]}, 2.5], "c": "007"}, {},
          {"id": "123456789012345678901", "ok": true}])");
  expect_records("", "[]");
}

TEST_F(rows, a_bad_json_line_is_refused_with_its_number_and_the_cause) {
  is_json = true;
  expect_refused("{}\r\n\r\n{\"a\": NaN}\n", "line 3 is not valid JSON at byte 7: invalid literal");
  expect_refused("{}\n{\"a\": 1", "line 2 is not valid JSON");
  expect_refused("{} {}\n", "line 1 is not valid JSON");
  expect_refused("{\"a\": \"caf\xE9\"}", "line 1 is not valid JSON");
  expect_refused("[{}, {}]\n", "line 1 begins an array");
  expect_refused("7\n", "line 1 is a bare number");
  expect_refused(R"({"a": 1, "a": 2})", R"(line 1 has the key "a" twice)");
  expect_refused("{\"a\":" + std::string(100'000, '['), "line 1 nests more than 100 deep");
  expect_refused("{" + std::string(17 << 20, ' '), "line 1 is longer than 16 MiB");
}

TEST_F(rows, a_restored_reader_goes_on_from_the_very_next_record) {
  const auto check = [&](const std::string& text) {
    const json all = rest_of(*open(text));
    ASSERT_EQ(all.size(), 3U);
    for (std::ptrdiff_t read = 0; read <= 3; ++read) {
      EXPECT_EQ(resume(text, state_after(text, read)),
                json(json::array_t(all.begin() + read, all.end())));
    }
  };
  check("\uFEFFTitle\r\n\r\na;b\r\n\"x\r\ny\";1,5\r\n\r\nz;2\rw;3\nTotal;6,5");
  is_json = true;
  check("\uFEFF{\"a\":1}\r\n\r\n{\"a\":2}\r{\"a\":3}");
}

TEST_F(rows, only_what_comes_after_the_saved_position_may_change) {
  const std::string text = long_table();
  const task state = state_after(text, 49'999);
  EXPECT_EQ(resume(text + "7,c\n", state).dump(),
            R"([{"n":49999,"name":"a\r\nb"},{"n":7,"name":"c"}])");
  expect_failure([&] { resume(text + "x,c\n", state); }, "row 50002, column 1");

  std::string edited = text;
  edited[text.find("\n25000,") + 1] = '3';
  for (const std::string& changed : {edited, text.substr(0, text.find("40000,"))}) {
    expect_failure([&] { resume(changed, state); }, "its first 50000 rows have changed");
  }
  expect_failure([&] { resume("n\n123\n", state_after("n\n12", 1)); }, "its first 2 rows have");
  EXPECT_EQ(resume("n\n1\n2\n", state_after("n\n1\n002\n", 1)).dump(), R"([{"n":"2"}])");
}

}  // namespace
}  // namespace spillway::test
